"""The step loop, the scheduler and the KV block pool. Nothing here imports torch."""
