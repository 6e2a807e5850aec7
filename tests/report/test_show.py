import re
import shutil
from xml.etree import ElementTree

import pytest

from tests.browser import open_page
from tests.building import build
from tests.invoking import invoke
from tests.needs import SAMPLE, program, real_files
from tests.npz_files import save, tile_arrays, tile_path, tile_source, worked_example

pytestmark = pytest.mark.slow

HOSTILE = '<img src=x onerror=alert(1)> &lt; \\N " {{7*7}}'
DESKTOP = {"viewport": {"width": 1400, "height": 800}}
PHONE = {"viewport": {"width": 390, "height": 700}, "is_mobile": True}
SVG = "{http://www.w3.org/2000/svg}"


def drawn(path, kind):
    """The text and the shapes of each node, edge or cluster, by Graphviz's name for it."""
    groups = ElementTree.parse(path).iterfind(f".//{SVG}g[@class='{kind}']")
    return {
        group.findtext(f"{SVG}title"): (
            " ".join(text.text for text in group.iter(f"{SVG}text")),
            ElementTree.tostring(group).decode(),
        )
        for group in groups
    }


@pytest.fixture
def example(source):
    return save(tile_path(source, "example"), worked_example())


def test_a_path_and_an_id_tell_the_same_call_tree(example, source, out):
    build(source, out)
    assert (
        invoke("show", example)
        == invoke("show", "train/example.npz", "--out", out)
        == (
            "example: 13 nodes, 13 edges, 3 computations\n"
            "Output: node 12, fusion tuple\n"
            "Roots:  2, 8, 12\n\n"
            "entry: computation 2 (4 nodes), root: node 12, fusion tuple\n"
            "└─ fusion calls computation 1 (6 nodes), root: node 8, tuple\n"
            "   └─ reduce calls computation 0 (3 nodes), root: node 2, add f32[]\n"
        )
    )
    assert "7 = f32[64] reduce(6, 5, computation 0)" in invoke("show", example, "--computation", 1)
    assert "Did you mean example" in invoke("show", "exmaple", "--out", out, code=1)
    assert "from 0 to 2" in invoke("show", example, "--computation", 3, code=1)


def test_the_picture_marks_computations_roots_the_output_and_calls(example, tmp_path):
    program("dot")
    invoke("show", example, "--to", picture := tmp_path / "x.svg")
    nodes = drawn(picture, "node")
    assert [len(drawn(picture, kind)) for kind in ("node", "node caption", "cluster")] == [13, 3, 3]
    assert [nodes[node][0] for node in ("2", "6", "12")] == [
        "2 add (root) f32[]",
        "6 convolution f32[8,28,28,64]",
        "12 fusion (output) tuple",
    ]
    assert {
        name for name, (_, shapes) in drawn(picture, "edge").items() if "dasharray" in shapes
    } == {"2->7", "8->12"}


def test_a_large_program_draws_as_a_folded_call_tree_whose_parts_open(real_out, tmp_path):
    program("dot")
    arguments = (
        "show",
        "3a0c5517a87df8d82fd637b83298a3ba",
        "--out",
        real_out,
        "--to",
        picture := tmp_path / "x.svg",
    )
    assert "as a call tree" in invoke(*arguments)
    boxes = [text for text, _ in drawn(picture, "node").values()]
    assert len(boxes) == 6
    assert any(re.match(r"computation 1 .*one of 1,501 identical", text) for text in boxes)
    invoke(*arguments, "--computation", 1532)
    assert "(output)" in drawn(picture, "node")["21917"][0]
    assert "without the 14,781 nodes" in picture.read_text()


def test_without_graphviz_a_dot_file_still_works_and_a_picture_says_what_to_install(
    example, tmp_path, monkeypatch
):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "apt-get install graphviz" in invoke("show", example, "--to", tmp_path / "x.svg", code=1)
    assert "End its name in .svg" in invoke("show", example, "--to", tmp_path / "x.png", code=1)
    invoke("show", example, "--to", tmp_path / "x.dot")
    assert "subgraph cluster_2" in (tmp_path / "x.dot").read_text()
    assert not list(tmp_path.glob("x.[sp]*"))


def test_a_file_name_stays_text_in_the_picture_page_and_the_report(source, out, tmp_path):
    program("dot")
    for split in ("train", "valid"):
        path = save(tile_path(source, HOSTILE, split), tile_arrays())
    build(source, out)
    invoke("show", path, "--to", tmp_path / "graph.html")
    invoke("show", path, "--to", tmp_path / "graph.svg")
    assert HOSTILE in ElementTree.parse(tmp_path / "graph.svg").getroot().itertext()
    invoke("report", "--out", out)
    with open_page() as page:
        requests = []
        page.on("request", lambda request: requests.append(request.url))
        pages = [(tmp_path / "graph.html").as_uri(), (out / "report.html").as_uri()]
        page.goto(pages[0])
        assert page.title() == page.locator("h1").text_content() == HOSTILE
        page.goto(pages[1])
        assert page.locator("li code").first.text_content() == f"train/{HOSTILE}"
        assert page.locator("img").count() == 0
        assert page.locator("svg").count() == 6
        assert (
            page.get_by_role("row")
            .filter(has_text="training")
            .first.locator("td")
            .nth(1)
            .inner_text()
            == "12"
        )
    assert requests == pages


def whole_nodes(page):
    """The ids of the nodes that are wholly on the first screen, with text that can be read."""
    return page.evaluate("""() => {
        const frame = document.querySelector("#frame").getBoundingClientRect();
        return [...document.querySelectorAll(".node:not(.caption)")].filter(node => {
            const box = node.getBoundingClientRect();
            return box.left >= frame.left && box.right <= Math.min(frame.right, innerWidth)
                && box.top >= frame.top && box.bottom <= Math.min(frame.bottom, innerHeight)
                && node.querySelector("text").getBoundingClientRect().height >= 11;
        }).map(node => node.id);
    }""")


@pytest.mark.parametrize("files", ["sample", "real"])
def test_every_page_opens_on_a_whole_node(files, tmp_path):
    program("dot")
    found = sorted((real_files() / "npz" if files == "real" else SAMPLE).rglob("*.npz"))
    chosen = found if files == "real" else found[:: len(found) // 6]
    for number, path in enumerate(chosen):
        invoke("show", path, "--to", tmp_path / f"{number}.html")
    for screen in (DESKTOP, PHONE):
        with open_page(**screen) as page:
            for number, path in enumerate(chosen):
                page.goto((tmp_path / f"{number}.html").as_uri())
                assert whole_nodes(page), path.name
                widths = page.evaluate("[innerWidth, document.documentElement.scrollWidth]")
                assert widths == [screen["viewport"]["width"]] * 2


def test_a_large_picture_opens_on_its_output_and_can_be_moved_zoomed_and_searched(source, tmp_path):
    def width():
        return page.locator("#frame svg").bounding_box()["width"]

    program("dot")
    save(source / "large.npz", tile_arrays(nodes=200))
    invoke("show", source / "large.npz", "--to", tmp_path / "page.html")
    with open_page(**DESKTOP) as page:
        page.goto((tmp_path / "page.html").as_uri())
        assert page.locator(".node", has_text="(output)").get_attribute("id") in whole_nodes(page)
        assert "Data flows down" not in page.locator("#frame").text_content()
        assert "n3" not in whole_nodes(page)
        page.get_by_role("searchbox").fill("3")
        assert ("n3" in whole_nodes(page), page.inner_text("output")) == (True, "1 of 1")
        page.get_by_role("searchbox").fill("F32")
        page.keyboard.press("Enter")
        assert page.inner_text("output").startswith("2 of ")
        page.get_by_role("searchbox").fill("no such node")
        assert page.inner_text("output") == "No match"

        before = width()
        page.get_by_label("Zoom in").click()
        assert width() > before
        top = page.locator("#frame svg").bounding_box()["y"]
        page.mouse.move(700, 500)
        page.mouse.down()
        page.mouse.move(700, 400, steps=4)
        page.mouse.up()
        assert page.locator("#frame svg").bounding_box()["y"] == pytest.approx(top - 100, abs=1)
        page.get_by_text("Fit", exact=True).click()
        assert page.locator("#frame").evaluate("frame => frame.scrollHeight <= frame.clientHeight")


def test_a_computations_page_lists_that_computation(example, tmp_path):
    program("dot")
    invoke("show", example, "--computation", 1, "--to", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert "7 = f32[64] reduce(6, 5, computation 0)" in page
    assert "entry:" not in page


def test_the_text_and_the_picture_count_identical_computations_alike(real_out, tmp_path):
    program("dot")
    text = invoke("show", "unet3d", "--out", real_out, "--to", tmp_path / "x.svg")
    boxes = " ".join(text for text, _ in drawn(tmp_path / "x.svg", "node").values())
    assert "one of 4 identical" in text
    assert set(re.findall(r"one of \d+", text)) == set(re.findall(r"one of \d+", boxes))


def test_on_a_phone_the_report_shows_every_count_and_legible_charts(sample_out, tmp_path):
    invoke("report", "--out", sample_out, "--to", tmp_path / "report.html")
    with open_page(**PHONE) as page:
        page.goto((tmp_path / "report.html").as_uri())
        for table in page.locator(".counts").all():
            assert table.evaluate("box => box.scrollHeight <= box.clientHeight")
            last = table.get_by_text("Rows in test").bounding_box()
            assert last["x"] + last["width"] <= 390
        scale = page.locator("svg").first.evaluate("svg => svg.getScreenCTM().a")
        assert 12 * scale >= 11


def test_the_report_describes_its_snapshot_and_says_what_is_stale(source, out):
    def report(*flags):
        invoke("report", "--out", out, *flags)
        return (out / "report.html").read_text()

    build(tile_source(source, 2, 1), out)
    assert "not up to date" not in report()
    build(source, out, splits="train", max_configs=10)
    page = report()
    assert "train was drawn with <code>seed 0, max_configs 10," in page
    assert "valid was drawn with <code>seed 0, max_configs 500," in page
    assert (
        "tile_xla valid is stale:\n  training, 1 of 1 shard: max_configs changed from 500 to 10"
        in page
    )
    assert "moved on to snapshot 2" in report("--snapshot", 1)
    shutil.rmtree(source)
    assert "tile_xla train: the source has no files for it now" in report()
