import pytest

from latenthive.cluster.config import Config
from latenthive.cluster.storage.run_directory import RunDirectory
from latenthive.cluster.studies.plan import plan_study
from latenthive.cluster.studies.registry import STUDY_KINDS
from latenthive.protocols.errors import InputError


@pytest.fixture
def plan_from_toml(tmp_path):
    def plan_from_toml(text, *overrides, study="scaling", **options):
        (tmp_path / "study.toml").write_text(f'study = "{study}"\n{text}')
        return plan_study(tmp_path / "study.toml", overrides, **options)

    return plan_from_toml


def get_cell_values(study, *keys):
    return [tuple(map(cell.get_value, keys)) for cell in study.cells]


@pytest.mark.parametrize("name", STUDY_KINDS)
def test_builtin_study_has_several_seeds_and_quick_variant(name):
    full, quick = plan_study(name), plan_study(name, quick=True)
    assert len({cell.config.seed for cell in full.cells}) > 1
    assert 1 < len(quick.cells) < len(full.cells)


def test_lag_and_staleness_cells_share_hive_configs():
    lag, staleness = plan_study("lag"), plan_study("staleness")
    assert set(get_cell_values(lag, "lmpo.max_lag", "lmpo.correction")) == {
        (n, c) for n in (0, 1, 2, 4, 8) for c in (0, 1)
    }
    assert len({lag.kind.get_hive_config(cell).model_dump_json() for cell in lag.cells}) == 1
    assert len({staleness.kind.get_hive_config(cell).model_dump_json() for cell in staleness.cells}) == 2


def test_memory_cells_share_composer_unless_training_config_differs():
    study = plan_study("memory", ["seed=0"])
    hive_configs = {cell.case or cell.id: study.kind.get_hive_config(cell).model_dump_json() for cell in study.cells}
    distinct_cases = {name for name, config in hive_configs.items() if config != hive_configs["latent"]}
    assert distinct_cases == {"no role", "frozen bank", "fixed prefix", "warm start only"}


def test_lists_become_axes_and_sweep_keys_vary_slowest(plan_from_toml):
    study = plan_from_toml(
        "[all]\nseed = [0, 1]\nmemory.k = 2\n[sweeps.a]\nworkload.skew = [0, 1]\n[sweeps.b]\nmemory.k = 3"
    )
    assert get_cell_values(study, "workload.skew", "seed", "memory.k") == [
        (0, 0, 2), (0, 1, 2), (1, 0, 2), (1, 1, 2), (1, 0, 3), (1, 1, 3),
    ]  # fmt: skip
    assert [cell.axes for cell in study.cells[3:5]] == [("workload.skew",), ()]


def test_list_valid_for_key_is_single_value(plan_from_toml):
    assert get_cell_values(plan_from_toml('[all]\nteam.also = ["solo", "camel"]'), "team.also") == [("solo + camel",)]
    assert get_cell_values(plan_from_toml('[all]\nteam.also = [["solo"], ["camel"]]'), "team.also") == [
        ("solo",),
        ("camel",),
    ]
    assert len(plan_from_toml("[all]\nteam.edges = [[1, 2], [2, 3]]").cells) == 1


def test_cases_set_several_keys_at_once(plan_from_toml):
    study = plan_from_toml("[sweeps.a]\nmemory.k = 2\ncases.x = { seed = 5 }\ncases.y = { memory.k = [3, 4] }")
    assert get_cell_values(study, "case", "memory.k", "seed") == [("x", 2, 5), ("y", 3, 0), ("y", 4, 0)]


def test_overrides_fix_or_create_axes(plan_from_toml):
    text = '[sweeps.a]\nmemory.k = [1, 2]\nbank.capacity = ["", 9]\n[sweeps.b]\n[quick.all]\nseed = 7'
    study = plan_from_toml(text, "memory.k=4", "workload.skew=[0,2]", quick=True, sweeps=["a"])
    assert get_cell_values(study, "bank.capacity", "workload.skew") == [(None, 0), (None, 2), (9, 0), (9, 2)]
    assert set(get_cell_values(study, "memory.k", "seed")) == {(4, 7)}


@pytest.mark.parametrize(
    ("study", "text", "message"),
    [
        ("speed", "", "Choose from staleness"),
        ("scaling", "memory.k = 1", "not a study file"),
        ("scaling", "[all]\nmemory.kk = 1", "Did you mean memory.k"),
        ("scaling", "[sweeps.a]\nmemory.k = [1, 0]", "'a': Bad config value memory.k = 0"),
        ("scaling", "[all]\nworkload.second = 1", "Did you mean workload.seconds"),
        ("scaling", "[all]\nworkload.seconds = -1", "Bad value workload.seconds"),
        ("scaling", "[all]\nseed = []", "empty list"),
        ("scaling", '[all]\nteam.name = ["solo", "duo"]', "duo"),
        ("scaling", "[sweeps.a]\ncases = [1]", "must be tables"),
        ("scaling", f"[all]\nseed = {list(range(200))}\ncluster.agents = {list(range(200))}", "40000 cells"),
        ("scaling", '[all]\ncluster.redis_url = ["unix:///a", "unix:///b"]', "cannot vary"),
        ("staleness", "[all]\nworkload.topics = 1000", "the built-in task has"),
        ("staleness", "[all]\nworkload = { seconds = 3600, read_rate = 1000 }", "the limit is"),
        ("lag", "[all]\nsimulation.enabled = true", "needs real models"),
        ("lag", '[all]\nmemory.design = "text"', "runs LMPO"),
        ("memory", '[all]\nworkload.test = "missing.csv"', "missing.csv"),
        ("memory", '[all]\nworkload.run = "missing"', "not a run directory"),
    ],
)
def test_plan_study_rejects_invalid_file_and_names_cause(plan_from_toml, study, text, message):
    with pytest.raises(InputError, match=message):
        plan_from_toml(text, study=study)


def test_workload_run_requires_trained_composer_and_same_training_config(plan_from_toml, tmp_path):
    RunDirectory(tmp_path / "run").save_config(Config())
    run = f"workload.run={tmp_path / 'run'}"
    with pytest.raises(InputError, match="no trained composer"):
        plan_from_toml("", run, study="memory")
    with pytest.raises(InputError, match=r"composer\.role differs"):
        plan_from_toml("", run, "composer.role=false", study="memory")


def test_cell_id_changes_with_task_file(plan_from_toml, tmp_path):
    def compute_cell_id(*questions, answer="yes"):
        (tmp_path / "tasks.csv").write_text("question,answer\n" + "".join(f"{text},{answer}\n" for text in questions))
        return plan_from_toml("", f"workload.tasks={tmp_path / 'tasks.csv'}", study="memory").cells[0].id

    assert compute_cell_id("a?", "b?") == compute_cell_id("a?", "b?") != compute_cell_id("a?", "b?", "c?")
    assert compute_cell_id("a?", "b?") != compute_cell_id("a?", "b?", answer="no")
