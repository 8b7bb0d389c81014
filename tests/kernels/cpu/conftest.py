import pytest
import torch


@pytest.fixture(autouse=True)
def one_torch_thread():
    """As in a rank. On a busy machine torch's threads also make the reference many times slower."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
