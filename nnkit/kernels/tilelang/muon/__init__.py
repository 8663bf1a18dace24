"""The passes of Muon around its products, which are left to torch."""
