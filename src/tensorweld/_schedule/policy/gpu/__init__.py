"""The cost model for a GPU: enough threads, loads that coalesce, few atomics and few launches."""
