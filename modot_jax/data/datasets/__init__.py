"""Dataset readers, grouped by family. `data.registry` maps each `data.layout` to one."""
