"""The NGU rule, leases, staleness and admission, on Redis."""
