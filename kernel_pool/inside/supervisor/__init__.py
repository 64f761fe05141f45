"""The process in each sandbox that obeys the host, and starts, measures and ends its kernels."""
