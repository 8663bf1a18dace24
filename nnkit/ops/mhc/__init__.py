"""The mHC ops."""
