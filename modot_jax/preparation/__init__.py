"""The `modot data` commands, which create, label, pack and validate datasets."""
