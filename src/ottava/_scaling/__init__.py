"""The autocast region, each module's scaling state, and the plan that they give to each call."""
