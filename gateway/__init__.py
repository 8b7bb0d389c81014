"""A process in front of replicas, which moves their streams when one dies or leaves. See docs/gateway.md."""
