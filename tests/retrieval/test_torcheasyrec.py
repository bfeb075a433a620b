import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import embedloom as el
from embedloom.retrieval.catalogue import Catalogue
from embedloom.retrieval.inputs import NO_COLUMNS
from embedloom.retrieval.tdm.torcheasyrec import read_tree, write_tree
from embedloom.retrieval.tdm.tree import Tree
from tests.retrieval.support import SMALL, sets

FILES = "node_table.txt", "edge_table.txt", "predict_edge_table.txt", "serving_tree"


def lines(folder, name):
    return (folder / name).read_text().splitlines()


def written(folder, ids, tree=None):
    tree = tree or Tree.even(len(ids), 2)
    write_tree(Catalogue(tree, el.to_keys(ids).numpy(), pa.array(ids), NO_COLUMNS, {}), folder)
    return folder


def test_six_items_line_by_line(command, tmp_path):
    rows = ["0,a,0.5", "1,a,1.5", "2,b,4", "3,c,", "4,c,2", "5,,6"]
    (tmp_path / "items.csv").write_text("\n".join(["item_id,category,price", *rows]))
    command("tree", "init", "--items", tmp_path / "items.csv", "--out", tmp_path / "run")
    command(
        "tree",
        "export",
        tmp_path / "run",
        "--out",
        out := tmp_path / "out",
        "--attr-delimiter",
        ";",
    )
    nodes, edges, predict, serving = (lines(out, name) for name in FILES)
    assert list(map(len, (nodes, edges, predict, serving))) == [15, 13, 14, 14]
    assert nodes[:5] == [
        "id:int64\tweight:float\tfeature:string",
        "-1\t1.0\t-1;6;a;2.8",
        "6\t1.0\t0;6;a;2.8",
        "7\t1.0\t1;7;a;2",
        "8\t1.0\t1;8;c;4",
    ]
    assert nodes[-3:] == ["3\t1.0\t3;3;c;", "4\t1.0\t3;4;c;2", "5\t1.0\t3;5;;6"]
    assert edges[:3] == ["src_id:int64\tdst_id:int64\tweight:float", "0\t9\t1.0", "0\t7\t1.0"]
    assert predict[:4] == [edges[0], "-1\t6\t1.0", "6\t7\t1.0", "6\t8\t1.0"]
    assert serving[:3] + serving[-3:] == ["4 2", "0 6", "1 7", "11 3", "12 4", "13 5"]
    features = pq.read_table(out / "node_feature/part-0.parquet").to_pydict()
    assert features["item_id"] == [*range(6, 13), *range(6)]

    command("tree", "init", "--tree", out, "--out", tmp_path / "back")
    before, after = (Catalogue.load(tmp_path / name) for name in ("run", "back"))
    assert (after.digest, after.attributes) == (before.digest, before.attributes)


@pytest.mark.parametrize(
    "ids", [["x y", *"bcdefghijklmnopq"], [-1, *range(16)], [2**63 - 2, *range(16)]]
)
def test_string_ids_where_numbers_will_not_do(tmp_path, ids):
    out = written(tmp_path / "out", ids)
    assert lines(out, FILES[0])[0].startswith("id:string")
    assert lines(out, "serving_tree")[1:3] == ["0 nonleaf#00", "1 nonleaf#01"]
    assert read_tree(out)[1].tolist() == el.to_keys(ids).tolist()


@settings(max_examples=15)
@given(slots=st.lists(st.integers(0, 26), min_size=1, max_size=30), keep=st.sampled_from(FILES[2:]))
def test_either_file_gives_the_tree_back(tmp_path_factory, slots, keep):
    tree, ids = Tree(3, 3, np.sort(slots)), list(range(100, 100 + len(slots)))
    out = written(tmp_path_factory.mktemp("tree"), ids, tree)
    for name in set(FILES) - {keep}:
        (out / name).unlink()
    found, _, found_ids = read_tree(out)
    assert found_ids.to_pylist() == ids
    assert len(set(found.slots)) == len(ids)
    assert (
        found.leaf_starts[: found.bounds[3]].tolist()
        == tree.leaf_starts[: tree.first_leaf].tolist()
    )


def test_leaves_at_two_depths_come_to_one(tmp_path):
    (tmp_path / "serving_tree").write_text("3 3\n0 20\n1 21\n2 7\n3 23\n4 5\n6 6\n11 8\n")
    tree, _, ids = read_tree(tmp_path / "serving_tree")
    assert (tree.depth, tree.slots.tolist(), ids.to_pylist()) == (2, [0, 2, 3, 7], [5, 6, 7, 8])


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("serving_tree", "1 8\n", "", "code 1 is missing"),
        ("serving_tree", "13 6", "13 5", "item '5' is a duplicate"),
        ("serving_tree", "13 6", "12 6", "line 14 repeats the code 12"),
        ("serving_tree", "13 6", "13", "line 14 should have 2 fields"),
        ("serving_tree", "4 2\n", "5 2\n", "should have 5 levels"),
        ("serving_tree", "4 2\n", "4 two\n", "whole number"),
        ("predict_edge_table.txt", "7\t8\t1.0\n", "", "no path leads from the root to node '8'"),
        ("predict_edge_table.txt", "13\t6\t", "13\t7\t", "node '7' is a duplicate"),
        ("predict_edge_table.txt", "-1\t7\t1.0\n", "", "from -1 to the root"),
    ],
)
def test_damage_is_named(tmp_path, name, old, new, message):
    out = written(tmp_path / "out", [1, 2, 3, 4, 5, 6])
    (tmp_path / name).write_text((out / name).read_text().replace(old, new, 1))
    with pytest.raises(el.InputError, match=f"{name}.*{message}"):
        read_tree(tmp_path)


@pytest.mark.parametrize("name", [FILES[0], *FILES[2:]])
def test_a_file_that_is_cut_off_disagrees_with_the_others(tmp_path, name):
    out = written(tmp_path / "out", [1, 2, 3, 4, 5, 6])
    (out / name).write_text("\n".join(lines(out, name)[:-1]))
    with pytest.raises(el.InputError, match="damaged"):
        read_tree(out)


def test_what_the_files_cannot_hold_is_refused(tmp_path):
    with pytest.raises(el.InputError, match="'a,b'"):
        written(tmp_path / "out", ["a,b", "c"])
    assert not list(tmp_path.iterdir())


def test_fit_starts_from_their_tree(command, fitted, world, tmp_path):
    command("tree", "export", fitted, "--out", tmp_path / "theirs")
    arguments = (
        "--data",
        world / "log.csv",
        "--tree",
        tmp_path / "theirs",
        "--out",
        tmp_path / "run",
    )
    command("tree", "fit", *arguments, *sets(*SMALL, "train.steps=2", "tree.rounds=1"))
    assert Catalogue.load(tmp_path / "run/export").digest == Catalogue.load(fitted).digest


def their_tree(folder):
    """Columns out of alphabetical order, two of them constant, and integers like counts."""
    out, nodes = written(folder, list(range(1, 41))), np.arange(41 + 63)
    features = pa.table(
        {
            "adgroup_id": nodes,
            "zone": pa.array(nodes % 3 + 9, pa.int32()),
            "brand": pa.array(nodes * 7 + 2**40, mask=nodes == 5),
            "Shop": pa.array([4] * len(nodes)),
            "made": pa.array(["NZ"] * len(nodes)),
            "price": nodes / 10,
            "age": pa.array(nodes % 4, pa.float32()),
        }
    )
    pq.write_table(features, out / "node_feature/part-0.parquet")
    return out, features.slice(1, 40)


def leaves_of(folder):
    return pq.read_table(folder / "node_feature/part-0.parquet")[-40:]


def test_their_attributes_come_back_as_they_were(command, tmp_path):
    theirs, items = their_tree(tmp_path / "theirs")
    events = [f"{user},{(user + time) % 40 + 1},{time}" for user in range(30) for time in range(6)]
    (tmp_path / "log.csv").write_text("\n".join(["user_id,item_id,timestamp", *events]))
    arguments = "--data", tmp_path / "log.csv", "--tree", theirs, "--out", tmp_path / "run"
    command("tree", "fit", *arguments, *sets(*SMALL, "train.steps=2", "tree.rounds=1"))
    for name in "run", "run/export":
        command("tree", "export", tmp_path / name, "--out", out := tmp_path / f"out-{len(name)}")
        assert leaves_of(out).equals(items)
        assert lines(out, FILES[0])[-2] == f"39\t1.0\t6,39,9,{39 * 7 + 2**40},4,NZ,3.9,3"


def test_an_ignored_attribute_keeps_its_position(command, tmp_path):
    theirs, items = their_tree(tmp_path / "theirs")
    ignore = sets("data.items.brand.kind=ignore")
    command("tree", "init", "--tree", theirs, "--out", tmp_path / "run", *ignore)
    command("tree", "export", tmp_path / "run", "--out", tmp_path / "out")
    assert leaves_of(tmp_path / "out").equals(
        items.set_column(2, "brand", pa.nulls(40, pa.int64()))
    )


def test_an_items_file_keeps_its_names_and_types_with_categories_first(command, tmp_path):
    items = np.arange(40)
    columns = {"sku": items, "price": items / 4, "zone_id": items % 3, "brand_id": items % 5}
    pq.write_table(pa.table(columns), tmp_path / "items.parquet")
    command("tree", "init", "--items", tmp_path / "items.parquet", "--out", tmp_path / "run")
    command("tree", "export", tmp_path / "run", "--out", tmp_path / "out")
    expected = pa.table(columns).select(["sku", "zone_id", "brand_id", "price"])
    assert leaves_of(tmp_path / "out").sort_by("sku").equals(expected)
