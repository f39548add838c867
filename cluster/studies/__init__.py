"""Parameter sweeps: a study file defines cells, and a StudyKind measures each one."""
