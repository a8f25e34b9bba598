import os

if "PYTEST_XDIST_WORKER" in os.environ:
    # Each worker has about one core, on which PyTorch's spinning threads would fight.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
