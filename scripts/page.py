"""Take the README's screenshot from a real paired run.

python scripts/page.py
"""

import shutil
from pathlib import Path

from playwright.sync_api import sync_playwright
from scratch import scratch_project

SCREENSHOT = Path(__file__).parents[1] / "docs/report.png"
TESTS = """
import pytest, torch

@pytest.mark.recbench(model="dlrm", sharding="table_wise", gate="step_time")
def test_ranker(recbench, train_step):
    head, features = torch.nn.Linear(512, {width}), torch.rand(256, 512)

    def step():
        train_step()
        head(features).sum().backward()

    recbench(step, samples=256)

@pytest.mark.recbench(model=["deepfm", "sparsenn"], sharding="row_wise")
def test_train(recbench, train_step):
    recbench(train_step)
"""


def main():
    with scratch_project(TESTS.format(width=256)) as project, sync_playwright() as playwright:
        project.commit("Start")
        (project.path / "test_it.py").write_text(TESTS.format(width=2048))
        options = ["--recbench-cpus=2", "--recbench-against=HEAD", "--recbench-html=r.html"]
        print(project.run(*options, check=False))
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1180, "height": 800})
        page.goto((project.path / "r.html").as_uri())
        page.screenshot(path=SCREENSHOT, full_page=True)


if __name__ == "__main__":
    main()
