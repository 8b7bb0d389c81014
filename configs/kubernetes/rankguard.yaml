# docs/deploying.md says how to build the image.
# kubectl create secret generic rankguard --from-literal=api-key=...
# kubectl apply -f configs/kubernetes/rankguard.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: rankguard
spec:
  # The front process is a single point of failure, so run two. With gateway.yaml, streams move between them.
  replicas: 2
  selector:
    matchLabels: {app: rankguard}
  strategy:
    # A pod holds its cards until it ends, so an update must not need a third set.
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  template:
    metadata:
      labels: {app: rankguard}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
    spec:
      # Longer than the preStop pause and --drain-timeout together.
      terminationGracePeriodSeconds: 150
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: rankguard}
      containers:
        - name: rankguard
          # The Dockerfile's image. Put your registry in front of its name.
          image: rankguard:0.1.0
          command: [rankguard, serve]
          args:
            - Qwen/Qwen2.5-7B-Instruct
            - --tensor-parallel-size=2
            - --host=0.0.0.0
            - --port=8000
            - --drain-timeout=120
            - --incident-dir=/data/incidents
          env:
            - name: RANKGUARD_API_KEY
              valueFrom:
                secretKeyRef: {name: rankguard, key: api-key}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: "4", memory: 32Gi}
            limits: {nvidia.com/gpu: 2}
          # /live answers while the model loads and while ranks recover. Liveness on /health would restart the one
          # process that holds the requests.
          startupProbe:
            httpGet: {path: /live, port: http}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /live, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          # /health stays 200 through a failover, so the pod stays in its service.
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 3
          lifecycle:
            # Lets the service stop sending requests before the server starts to refuse them.
            preStop:
              exec:
                command: [sleep, "10"]
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        # A persistent volume here keeps the download, the compiled kernels and the incident files when the pod goes.
        - {name: data, emptyDir: {}}
        # For NCCL. Weights and the KV cache do not use it.
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 2Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: rankguard
spec:
  selector: {app: rankguard}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: rankguard
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: rankguard}
