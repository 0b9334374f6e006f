"""The three ways that an epoch can take. Each turns a `Decision` into a list of stages."""
