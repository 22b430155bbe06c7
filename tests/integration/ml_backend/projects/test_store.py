import itertools
import subprocess
import sys

from ml_backend.modeling.checkpoint import load_model
from ml_backend.projects.model_registry import load_active_model
from ml_backend.projects.store import MAX_STORED_VERSIONS, ProjectStore
from tests.support.model_versions import add_placeholder_version, stage_placeholder_version

# For each input line, forks a child that calls add_run and is killed before its Nth rename or deletion.
KILL_SCRIPT = """
import itertools, os, signal, sys
from pathlib import Path
from ml_backend.projects.store import ProjectStore
from tests.support.model_versions import add_version

def kill_at_operation(event, arguments):
    if event in ("os.rename", "os.remove", "os.rmdir") and next(operation_counter) == int(operation_index):
        os.kill(os.getpid(), signal.SIGKILL)

for line in sys.stdin:
    operation_index, staging_directory = line.rstrip().split(" ", 1)
    if os.fork() == 0:
        operation_counter = itertools.count()
        sys.addaudithook(kill_at_operation)
        add_version(ProjectStore(Path(sys.argv[1]), 1), Path(staging_directory))
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
"""


def test_add_run_leaves_store_consistent_when_killed_at_any_operation(tmp_path, pytestconfig):
    project = ProjectStore(tmp_path, 1)
    for seed in range(MAX_STORED_VERSIONS + 1):
        add_placeholder_version(project, seed)
    command = [sys.executable, "-c", KILL_SCRIPT, tmp_path]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=pytestconfig.rootpath, text=True, **pipes) as process:
        for operation_index in itertools.count():
            previous_version = project.read_record().active_version
            staging_directory = stage_placeholder_version(project, 100 + operation_index)
            new_version = load_model(staging_directory).version
            print(operation_index, staging_directory, file=process.stdin, flush=True)
            exit_code = int(process.stdout.readline())
            assert exit_code in (0, -9)
            assert load_active_model(project, None).version in (previous_version, new_version)
            assert all(project.load_version(version) for version in project.read_record().history[1:])
            if exit_code == 0:
                break
            add_placeholder_version(project, 200 + operation_index)
    assert operation_index > 4
    assert len(project.list_versions()) == MAX_STORED_VERSIONS
