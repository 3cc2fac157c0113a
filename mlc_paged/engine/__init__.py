"""Scheduling, block sharing, sampling settings and speculation: policy, on top of the runtime."""
