"""One small set of ops (`ops`), written in plain torch (`reference`) and tuned for CPUs (`cpu`)."""
