"""The self-test and the latency measurements that ship with the package."""
