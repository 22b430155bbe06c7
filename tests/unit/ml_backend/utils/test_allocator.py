import platform
import subprocess
import sys

import pytest

COUNT_PAGE_FAULTS = """
import resource
from ml_backend.utils.allocator import retain_freed_memory

def count_page_faults():
    start_count = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    buffers = [b"x" * (8 << 20) for _ in range(8)]
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - start_count

retain_freed_memory()
print(count_page_faults(), count_page_faults())
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="The setting exists only in glibc.")
def test_retain_freed_memory_avoids_page_faults_on_reallocation():
    output = subprocess.check_output([sys.executable, "-c", COUNT_PAGE_FAULTS])
    first_count, second_count = map(int, output.split())
    assert second_count < first_count / 10
