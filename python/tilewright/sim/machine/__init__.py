"""The simulated GPU: threads, registers, memories, barriers and the scheduler."""
