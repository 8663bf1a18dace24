"""Suites that time one op on many shapes: their workloads, and the tables that condense them."""
