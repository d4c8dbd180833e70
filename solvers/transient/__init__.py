"""Initial value problems on any discretisation: Radau IIA steps, with a mesh that adapts on the way."""
