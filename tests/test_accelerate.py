"""Scripts for Accelerate, on ranks with split weights, against the stock Accelerator in one process."""

import contextlib
import json

import accelerate
import peft
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import transformers
from support import trainers
from support.trainers import as_launched, assert_same_results, decoder, files_in, tokenizer, weights_of

import shardplan as sp


class Lines(accelerate.tracking.GeneralTracker):
    name, requires_logging_directory = "lines", False
    tracker = None

    def __init__(self, path):
        super().__init__()
        self.path = path

    @accelerate.tracking.on_main_process
    def log(self, values, step=None):
        with open(self.path, "a") as file:
            print(json.dumps({name: float(x) for name, x in values.items()}), file=file)


def script(folder, strategy=None, resume=None, lora=False, precision="no", on_meta=False):
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    folder.mkdir(exist_ok=True)
    keywords = {"gradient_accumulation_steps": 2, "mixed_precision": precision, "log_with": Lines(folder / "log")}
    make = sp.Accelerator if dist.is_initialized() else accelerate.Accelerator
    accelerator = make(cpu=True, **keywords, **trainers.settings(strategy) if strategy else {})
    accelerator.init_trackers("run")
    with torch.device("meta" if on_meta else "cpu"):
        model = decoder()
    if lora:
        model.activation_checkpointing_enable()
        model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear"))
    torch.manual_seed(accelerator.process_index)  # The ranks must still shuffle alike.
    collate = transformers.DataCollatorForLanguageModeling(tokenizer(), mlm=False)
    data = [[{"input_ids": row} for row in trainers.rows(count, count)] for count in (13, 7)]
    loaders = [torch.utils.data.DataLoader(rows, 4, rows is data[0], collate_fn=collate) for rows in data]
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2, eps=1e-2)
    scheduler = transformers.get_linear_schedule_with_warmup(optimizer, 1, 4)
    model, optimizer, scheduler, training, held_out = accelerator.prepare(model, optimizer, scheduler, *loaders)
    if resume:
        accelerator.load_state(resume)
    logs = []
    for epoch in range(bool(resume), 2):
        model.train()
        for batch in training:
            with accelerator.accumulate(model):
                labels, logits = batch.pop("labels"), model(**batch, use_cache=False).logits
                loss = torch.nn.functional.cross_entropy(logits[:, :-1].transpose(1, 2), labels[:, 1:])
                accelerator.backward(loss)
                if accelerator.sync_gradients:
                    norm = accelerator.clip_grad_norm_(model.parameters(), 0.5)
                    accelerator.log({"loss": loss.detach(), "norm": norm, "rate": scheduler.get_last_lr()[0]})
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
        with torch.no_grad(), sp.profile(model) if strategy else contextlib.nullcontext() as profile:
            firsts = [model.eval()(**batch, use_cache=False).logits[:, 0, 0] for batch in held_out]
        assert not strategy or profile.wholly_planned
        firsts = torch.cat(accelerator.gather_for_metrics(firsts)) if strategy else torch.cat(firsts)
        logs.append({"rows": len(firsts), "logit": firsts.mean().item()})
        if not epoch:
            accelerator.save_state(folder / "state")
    accelerator.save_model(model, folder / "model")
    accelerator.save(optimizer.state_dict(), folder / "optimizer.pt")
    accelerator.unwrap_model(model).save_pretrained(folder / "export", is_main_process=accelerator.is_main_process)
    accelerator.end_training()
    accelerator.wait_for_everyone()
    return weights_of(model), logs + list(map(json.loads, (folder / "log").read_text().splitlines()))


@pytest.mark.parametrize(("strategy", "lora"), [("auto", False), ("zero", True)])
def test_a_script_saves_and_resumes_on_any_ranks(ranks, tmp_path, strategy, lora):
    alone = script(tmp_path / "alone", lora=lora)
    assert_same_results(ranks(2).run(as_launched, script, tmp_path / "out", strategy, lora=lora), alone)
    assert files_in(tmp_path / "out") == files_in(tmp_path / "alone")
    stored = [safetensors.torch.load_file(tmp_path / each / "model/model.safetensors") for each in ("out", "alone")]
    torch.testing.assert_close(*stored, rtol=1e-4, atol=1e-5)
    resumed = script(tmp_path / "again", resume=tmp_path / "out/state", lora=lora)
    assert_same_results([(resumed[0], alone[1])], alone)
    on_ranks = ranks(3).run(
        as_launched, script, tmp_path / "out3", "tensor", tmp_path / "out/state", lora, on_meta=True
    )
    assert_same_results(on_ranks, resumed)


def test_mixed_precision(ranks, tmp_path):
    on_ranks = ranks(2).run(as_launched, script, tmp_path / "out", "zero", precision="bf16")
    assert_same_results(on_ranks, script(tmp_path / "alone", precision="bf16"), 2 * torch.finfo(torch.bfloat16).eps)


def refusals():
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    x = torch.randn(4, 3)
    model = sp.parallelize(torch.nn.Linear(3, 2), x, **trainers.settings("zero"))
    with pytest.raises(sp.ShardplanError, match=r"shardplan\.Accelerator\("):
        accelerate.Accelerator(cpu=True).prepare(model)
    with pytest.raises(sp.ShardplanError, match="fsdp_plugin can't be used"):
        sp.Accelerator(fsdp_plugin=object())
    accelerator = sp.Accelerator(cpu=True)
    assert accelerator.prepare(model) is model
    assert accelerate.utils.broadcast_object_list([accelerator.process_index], 1) == [1]
    assert accelerate.utils.broadcast(torch.tensor(accelerator.process_index + 3)) == 3
    if accelerator.is_main_process:
        accelerator.set_trigger()
    assert accelerator.check_trigger() and not accelerator.check_trigger()
    with pytest.raises(sp.ShardplanError, match="Every rank must"):
        accelerator.get_state_dict(model) if accelerator.is_main_process else accelerator.wait_for_everyone()


def test_a_stock_accelerator_and_saving_on_one_rank_are_refused(ranks):
    ranks(2).run(as_launched, refusals)
