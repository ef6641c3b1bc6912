"""`tile-opt`: runs our passes and upstream's on textual IR."""
