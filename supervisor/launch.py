"""Opens the cluster that the settings ask for."""

from rankguard.spec.settings.schema import Settings
from rankguard.supervisor.cluster import Cluster, LocalCluster
from rankguard.supervisor.ray.cluster import open_ray_cluster


async def open_cluster(settings: Settings) -> Cluster:
    return LocalCluster(settings) if settings.distributed_executor_backend == "mp" else await open_ray_cluster(settings)
