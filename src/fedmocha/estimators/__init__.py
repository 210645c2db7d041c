"""Multi-task models with the interface of scikit-learn."""
