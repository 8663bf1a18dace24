"""The mixture of experts, and its routing."""
