"""The Ray and Redis that a run starts for itself, or joins."""
