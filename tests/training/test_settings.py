import pytest

from embedloom.errors import InputError
from embedloom.ranking import RankingConfig
from embedloom.training.settings import load_config, to_toml


def test_later_sources_win_and_the_result_round_trips(tmp_path):
    first, second = tmp_path / "first.toml", tmp_path / "second.toml"
    first.write_text("seed = 1\n[train]\nsteps = 5\nepochs = 2\nbatch_size = 9")
    second.write_text("\ufeff[train]\r\nepochs = 3\r\n")
    config = load_config(RankingConfig, [first, second], ["seed=7", "train.steps="])
    train = config.train
    assert (config.seed, train.steps, train.epochs, train.batch_size) == (7, None, 3, 9)

    first.write_text(to_toml(config))
    assert load_config(RankingConfig, [first]) == config


def test_a_tables_own_settings_win_and_leave_the_rest_alone(tmp_path):
    saved = tmp_path / "config.toml"
    saved.write_text(
        "[tables]\nadmit_after = 5\nmax_keys = 7\n"
        "by_name.c1.admit_after = 1\nby_name.'c*' = { admit_after = 2, max_keys = 9 }"
    )
    saved.write_text(to_toml(load_config(RankingConfig, [saved])))
    settings = load_config(RankingConfig, [saved]).tables.by_table(["c1", "c2", "user"])
    limits = [(own["admit_after"], own["max_keys"]) for own in settings.values()]
    assert limits == [(1, 9), (2, 9), (5, 7)]


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("data.label=clicked", "clicked"),
        ("data.label=2024", "2024"),
        ("data.label=true", "true"),
        ('data.label="a b"', "a b"),
        ("data.label=a=b", "a=b"),
        ("data.shuffle=False", False),
        ("dense.lr = 1e-3", 0.001),
        ("model.top=[8, 4]", [8, 4]),
        ("model.top=8,4", [8, 4]),
        ("model.top=8", [8]),
        ("model.top=[]", []),
        ("record.steps=7", "7"),
        ("record.steps=[3,1,2]", "1-3"),
        ("record.steps=50,1-10", "1-10,50"),
    ],
)
def test_set_reads_values_as_people_type_them(override, expected):
    section, key = override.partition("=")[0].strip().split(".")
    assert getattr(getattr(load_config(RankingConfig, [], [override]), section), key) == expected


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.epocs=2", "--set: unknown key train.epocs; did you mean train.epochs?"),
        ("batch_size=2", "did you mean train.batch_size?"),
        ("sprase.lr=2", "unknown key sprase.lr; did you mean sparse.lr?"),
        ("data.columns.a.knd=id", "did you mean data.columns.a.kind?"),
        ("train.batch_size=0", "train.batch_size cannot be 0"),
        ("train.steps=true", "train.steps cannot be True"),
        ("dense.lr=nan", "dense.lr cannot be nan"),
        ("train.precision=fp16", "'fp32' or 'bf16'"),
        ("sparse.weight_decay=0.1", "adagrad has no weight_decay"),
        ("tables.by_name.a.maxkeys=1", "did you mean tables.by_name.a.max_keys?"),
        ("record.steps=0-4", "counted from 1"),
        ("record.steps=all", "record.steps cannot be 'all'"),
        ("train=3", "train is a section"),
        ("train.steps", "KEY=VALUE"),
    ],
)
def test_a_bad_setting_is_named(override, message):
    with pytest.raises(InputError) as error:
        load_config(RankingConfig, [], [override])
    assert message in str(error.value)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        (b"seed = 1\n[train\n", "line 2"),
        ("seed = 1".encode("utf-16"), "UTF-8"),
        (b"[train]\nstep = 1", "did you mean train.steps?"),
    ],
)
def test_a_bad_file_is_named(tmp_path, content, message):
    path = tmp_path / "mine.toml"
    if content:
        path.write_bytes(content)
    with pytest.raises(InputError, match=r"mine\.toml: ") as error:
        load_config(RankingConfig, [path])
    assert message in str(error.value)
