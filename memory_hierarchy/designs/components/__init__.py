"""The parts that `build_design` combines: encoders, stores, retrievers and managers."""
