import json

import pytest

from data_pipeline import UserError
from pretrain.network.config import LAYER_KINDS
from pretrain.recipe.deepspeed_config import DeepSpeedFile, split_batch
from pretrain.recipe.precedence import shipped_names
from pretrain.recipe.resolve import RunFlags, resolve
from pretrain.recipe.stored import differences, read_resolved, to_toml


def recipe_of(*assignments, **flags):
    return resolve(RunFlags(assignments=assignments, **flags))[0]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_later_wins_size_recipe_file_flags(tmp_path, encoding):
    (tmp_path / "base.toml").write_text('extends = "mcdlm-warm"\nsize = "170m"\nseed = 1')
    text = 'extends = "base.toml"\r\nseed = 2\r\n[objective]\r\nkappa = 0.2\r\n[loop]\r\nmax = 3'
    (tmp_path / "mine.toml").write_bytes(text.encode(encoding))
    recipe = recipe_of("loop.max=5", recipe=str(tmp_path / "mine.toml"))
    assert (recipe.name, recipe.model.width, recipe.seed, recipe.loop.max) == ("mine", 768, 2, 5)
    assert (recipe.objective.warm, recipe.objective.kappa) == (0.8, 0.2)


@pytest.mark.parametrize("name", shipped_names("recipe"))
def test_a_resolved_recipe_reads_back_unchanged(tmp_path, name):
    recipe = recipe_of("optimizer.warmup_steps=7", recipe=name, size="1b", data=["some 'data'"])
    (tmp_path / "recipe.toml").write_text(to_toml(recipe))
    assert read_resolved(tmp_path / "recipe.toml") == recipe
    assert recipe_of(recipe=str(tmp_path / "recipe.toml")) == recipe


def test_a_plain_recipe_does_not_mind_the_sizes_loop_block():
    assert recipe_of("model.layers=1", recipe="mdlm").loop.start == 0


def test_only_changes_to_the_result_count_as_differences():
    base = recipe_of()
    assert (
        differences(base, recipe_of("batch.micro=2", "log.wandb=offline", "checkpoint.keep=9"))
        == {}
    )
    assert differences(base, recipe_of("seed=4")) == {"seed": "seed was 0, and is now 4"}


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("optimiser.lr=1", "did you mean 'optimizer.lr'"),
        ("lr=1", "did you mean 'optimizer.lr'"),
        ("name=a/b", "names a folder"),
        ("model=1", "did you mean 'model.layers'"),
        ("objective.kappa=0.3", "unknown key 'objective.kappa'"),
        ("objective.kind=masked", "unknown objective.kind 'masked'"),
        ("loop.start=3", "outside the network"),
        ("loop.layers=3", "outside the network"),
        ("loop.max=0", "loop.max cannot be 0"),
        ("model.layers=true", "not a switch"),
        ("model.layers=2.5", "model.layers cannot be 2.5"),
        ("model.heads=5", "multiple of twice model.heads"),
        ("optimizer.lr=nan", "optimizer.lr cannot be nan"),
        ("optimizer.betas=[0.9]", "optimizer.betas cannot be"),
        ("optimizer.schedule=linear", "'constant', 'cosine' or 'wsd'"),
        ("budget.flops=1e999999999", "between 1 and 1e30"),
        ("budget.flops=lots", "between 1 and 1e30"),
        ("objective.kind=udlm", "unknown objective.kind"),
        ("objective.kind=uniform_diffusion", "needs model.time_conditioning"),
        ("teacher.seed=1", "for a distillation"),
        ("size=170", "did you mean '170m'"),
        ("seed", "KEY=VALUE"),
    ],
)
def test_bad_settings_are_refused_by_name(assignment, message):
    with pytest.raises(UserError, match=message):
        recipe_of(assignment)


def test_bad_recipes_are_refused_by_name(tmp_path):
    for name, text in {"circle": 'extends = "circle.toml"', "broken": "seed = "}.items():
        (tmp_path / f"{name}.toml").write_text(text)
    for recipe, message in [
        ("loopmdn", "did you mean 'loopmdm'"),
        (tmp_path / "absent.toml", "does not exist"),
        (tmp_path / "circle.toml", "extends itself"),
        (tmp_path / "broken.toml", "not valid TOML"),
    ]:
        with pytest.raises(UserError, match=message):
            recipe_of(recipe=str(recipe))
    with pytest.raises(UserError, match="exclude each other"):
        recipe_of("budget.steps=3", flops="1e15")


@pytest.fixture
def ds_config(tmp_path):
    def write(content):
        path = tmp_path / "ds.json"
        path.write_text(content if isinstance(content, str) else json.dumps(content))
        return str(path)

    return write


def filled(path, *assignments, ranks=2, bf16_device=False):
    recipe, file = resolve(RunFlags(ds_config=path, assignments=assignments), ranks)
    precision = file.precision(bf16_device=bf16_device)
    return recipe, file.filled(recipe, split_batch(recipe, ranks), precision, 10**6)


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_one_shipped_config_is_bf16_on_a_gpu_and_float32_on_a_cpu(stage):
    cpu, gpu = (filled(f"ds_configs/zero{stage}.json", bf16_device=on)[1] for on in (False, True))
    assert (cpu["bf16"], gpu["bf16"]) == ({"enabled": False}, {"enabled": True})
    # At stage 1 the trainer keeps that float32 sum itself.
    assert gpu.get("data_types") == ({"grad_accum_dtype": "fp32"} if stage > 1 else None)
    assert (cpu["zero_optimization"]["stage"], cpu["gradient_clipping"]) == (stage, 1.0)
    assert "auto" not in json.dumps(cpu)


def test_concrete_values_are_honoured_and_auto_is_filled(ds_config):
    recipe, config = filled(
        ds_config("""{
          // As people write them, with comments and trailing commas.
          "train_micro_batch_size_per_gpu": 3, "gradient_accumulation_steps": 5,
          "train_batch_size": "auto", "gradient_clipping": 0.5,
          "fp16": {"enabled": "auto", "loss_scale": 0},
          "optimizer": {"type": "AdamW", "params": {"lr": 1e-4, "betas": "auto", "eps": 1e-6}},
          "scheduler": {"type": "WarmupDecayLR",
                        "params": {"warmup_num_steps": 9, "total_num_steps": 90}},
          "zero_optimization": {"stage": 2, "reduce_bucket_size": 5000,},
        }"""),
        "optimizer.lr=0.0001",
    )
    assert (recipe.batch.size, recipe.budget.steps, recipe.budget.flops) == (30, 90, None)
    optimizer = recipe.optimizer
    assert (optimizer.lr, optimizer.eps, optimizer.betas) == (1e-4, 1e-6, (0.9, 0.95))
    assert (optimizer.schedule, optimizer.decay, optimizer.warmup_steps) == ("wsd", 1.0, 9)
    assert (config["train_batch_size"], config["gradient_clipping"]) == (30, 0.5)
    assert config["zero_optimization"]["reduce_bucket_size"] == 5000


@pytest.mark.parametrize(
    ("content", "assignment"),
    [
        ({"train_batch_size": 32}, "batch.size=8"),
        ({"train_micro_batch_size_per_gpu": 4, "gradient_accumulation_steps": 4}, "batch.size=8"),
        ({"gradient_clipping": 0}, "optimizer.clip=1"),
        ({"optimizer": {"params": {"lr": 0.1}}}, "optimizer.lr=0.2"),
        ({"scheduler": {"params": {"total_num_steps": 5}}}, "budget.flops=1e12"),
    ],
)
def test_a_contradiction_names_both_sides(ds_config, content, assignment):
    with pytest.raises(
        UserError, match=f'--set {assignment} contradicts "{next(iter(content))}.*ds.json'
    ):
        filled(ds_config(content), assignment)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"optimizer": {"type": "Lamb"}}, '"optimizer.type": "Lamb".* not supported'),
        ({"optimizer": {"params": {"amsgrad": True}}}, "amsgrad.* not supported"),
        ({"zero_optimization": {"offload_param": {"device": "nvme"}}}, "nvme.* not supported"),
        ({"zero_optimisation": {"stage": 3}}, 'did you mean "zero_optimization"'),
        ({"gradient_allreduce_op": "sum"}, '"gradient_allreduce_op": "sum".* use "mean"'),
        ({"zero_optimization": {"stage": None}}, '"zero_optimization.stage": null.* 2 or 3'),
        ({"zero_optimization": {"stage": True}}, "stage.* not supported"),
        ({"zero_optimization": {"zenflow": {}}}, "zenflow.* effect here is unknown"),
        ({"zero_optimization.stage": 3}, "nest it"),
        ({"communication_data_type": "bf16"}, "does not fit a run in float32"),
        ({"zero_optimization": 2}, "should be an object"),
        ({"fp16": {"enabled": True}}, "A stopped run resumes in either"),
        ({"train_batch_size": 7}, "cannot be shared by 2 ranks"),
        ({"train_batch_size": -4}, "batch.size cannot be -4 .*train_batch_size"),
        ('{"train_batch_size": 4, "train_batch_size": 8}', "twice"),
        ('{"train_batch_size": 4', "not valid JSON"),
        ('{"gradient_clipping": NaN\n}', "should be a finite number"),
        ("", "JSON object"),
    ],
)
def test_unusable_deepspeed_files_are_refused(ds_config, content, message):
    with pytest.raises(UserError, match=message):
        filled(ds_config(content))


def test_a_missing_deepspeed_file_is_not_replaced_by_a_shipped_one(tmp_path):
    with pytest.raises(UserError, match="does not exist"):
        DeepSpeedFile.read(str(tmp_path / "zero2.json"))


def test_the_micro_batch_is_the_largest_divisor_within_its_token_limit():
    split = split_batch(recipe_of("batch.size=60", "batch.micro_tokens=512"), 2)
    assert (split.accumulation, split.micro) == (5, 6)


def test_unit_init_is_refused_for_tied_embeddings():
    with pytest.raises(UserError, match=r"cannot go with model\.tie_embeddings"):
        resolve(RunFlags("tinygsm", assignments=["model.unit_init=true"]))


@pytest.mark.parametrize("size", ["30m", "50m", "80m", "170m", "320m", "640m", "1b", "3b"])
def test_a_new_mlp_is_a_multiple_of_64_and_a_stored_one_keeps_its_width(tmp_path, size):
    recipe = recipe_of(size=size, preset="tuned")
    assert recipe.network(301, 300).mlp_width % 64 == 0
    lines = to_toml(recipe).splitlines()
    (stored := tmp_path / "recipe.toml").write_text(
        "\n".join(line for line in lines if not line.startswith("mlp_width"))
    )
    released = LAYER_KINDS[recipe.model.block].usual_mlp_width(recipe.model.width)
    for read in (read_resolved(stored), recipe_of(recipe=str(stored))):
        assert read.network(301, 300).mlp_width == released
