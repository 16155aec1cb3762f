from concurrent.futures import ThreadPoolExecutor

import pytest

import jaxsample as js
from tests.support.programs import free_port, run

pytestmark = pytest.mark.long


def test_two_processes_together_match_one():
    address = f"127.0.0.1:{free_port()}"

    def host(number):
        printed = run("examples/multi_host.py", address, 2, number, JAX_PLATFORMS="cpu")
        return [
            [int(x) for x in line.split()[2:]] for line in printed.splitlines() if "step" in line
        ]

    with ThreadPoolExecutor() as pool:
        first, second = pool.map(host, range(2))
    for step in range(3):
        whole = js.streams.Shuffled(0, 10**9).batch(step, 8).indices.tolist()
        assert (first[step], second[step]) == (whole[::2], whole[1::2])
