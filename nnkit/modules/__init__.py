"""The nn.Modules: parameters, initialisation and composition."""
