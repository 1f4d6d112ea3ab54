"""An optimising tensor-graph compiler."""
