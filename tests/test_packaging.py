import json
import shutil
import zipfile


def test_the_wheel_runs_beside_a_hosts_own_app_and_config(root, tmp_path, write, shell):
    shutil.copytree(
        root, tmp_path / "source", ignore=shutil.ignore_patterns(".*", "runs", "build", "*.egg-info")
    )
    shell("python", "-m", "build", "--wheel", "--no-isolation", "--outdir", "dist", "source")
    with zipfile.ZipFile(next((tmp_path / "dist").glob("*.whl"))) as wheel:
        assert {name.split("/")[0].split("-")[0] for name in wheel.namelist()} == {"kernelyard"}
        assert not any("/tests/" in name for name in wheel.namelist())
        wheel.extractall(tmp_path / "site")
    for package in "app", "config", "containers":
        write(f"{package}/__init__.py", "raise SystemExit('the host package was imported')")
    code = "import kernelyard.app.cli as cli; assert '/site/' in cli.__file__; cli.main()"
    done = shell("python", "-c", code, "run", "digits", "--json", PYTHONPATH=str(tmp_path / "site"))
    assert json.loads(done.stdout)["metrics"]["accuracy"] >= 0.95
