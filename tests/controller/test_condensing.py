from pytest_recbench.controller.output import condensed


def test_a_scripts_routine_output_gives_way_to_what_matters():
    lines = [f"INFO:torchrec.planner:table_{n} is placed" for n in range(900)]
    lines += ["WARNING: the loss is nan", "".join(f"\r{n}%|## | {n}/100" for n in range(101))]
    lines += [f"step {n}: loss 0.{n}" for n in range(900)]
    text = condensed("\n".join([*lines, "the end"]))
    assert len(text) < 400
    assert text.startswith("WARNING: the loss is nan\n100%|## | 100/100\nstep 0:")
    assert "lines left out; -s shows all" in text
    assert text.endswith("step 899: loss 0.899\nthe end\n")


def test_short_output_is_left_alone():
    assert condensed("INFO: one\nINFO: two\n") == "INFO: one\nINFO: two\n"
