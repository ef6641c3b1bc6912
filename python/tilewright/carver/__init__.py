"""The one part of TileLang's `carver` that kernels need: facts about the GPU."""
