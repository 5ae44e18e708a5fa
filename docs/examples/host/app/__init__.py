"""A team's own service, which happens to be called `app` too."""
