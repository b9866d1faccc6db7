"""The models whose steps are timed. Each of the published ones needs the group `published`."""
