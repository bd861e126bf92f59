"""`mpirpc shell` on a real terminal."""

import sys

import pytest

from tests.support.terminal import answer_prompts, on_terminal


@pytest.mark.parametrize("prompt", ["IPython", pytest.param("plain", marks=pytest.mark.any_mpi)])
def test_a_session_calls_what_is_typed_and_outlives_ctrl_c(tmp_path, prompt):
    (tmp_path / "mine.py").write_text("PLACE = 'callee'\ndef place(): return PLACE\n")
    command = [sys.executable, "-m", "mpirpc", "shell", "-n", 2, *["--plain"] * (prompt == "plain")]
    env = {"IPYTHONDIR": str(tmp_path), "PROMPT_TOOLKIT_NO_CPR": "1"}
    with on_terminal(command, env=env, cwd=tmp_path) as terminal:

        def run(*statements):
            for statement in statements:
                terminal.sendline(f"exec({statement!r}); print('do' + 'ne')")
                assert terminal.expect(["done", "Traceback"]) == 0, statement
                terminal.expect(">>> " if prompt == "plain" else r"In \[")

        terminal.expect(">>> " if prompt == "plain" else r"In \[")
        run("import os, time, mine; assert os.isatty(0)", "call = mpirpc.rpc_sync")
        run("def f(x): return x + 1", "assert call(1, f, (1,)) == 2")
        run("def f(x): return x * k", "k = 5; assert call(1, f, (2,)) == 10")
        run("class A:\n def get(self): return k", "a = call(1, A); k = 6")
        run("assert type(a) is A and a.get() == 6 and call(1, a.get) == 6")
        run("class A:\n def get(self): return -k")
        run("assert mpirpc.remote(1, A).rpc_sync().get() == -6")
        run("mine.PLACE = 'caller'; assert call(1, mine.place) == 'callee'")

        terminal.sendline("fail = lambda: 1 + {}['absent']; call(1, fail)")
        terminal.expect(r'File "<i[^>]+>", line 1, in <lambda>\s+fail = lambda: 1 \+')
        terminal.expect(">>> " if prompt == "plain" else r"In \[")

        run("def slow(): print('as' + 'leep', flush=True); time.sleep(600)")
        terminal.sendline("call(1, slow)")
        terminal.expect("asleep")
        terminal.sendintr()
        terminal.expect("KeyboardInterrupt")
        terminal.expect(">>> " if prompt == "plain" else r"In \[\S*\d\d")

        run("def stop(secret):\n breakpoint()\n return secret")
        terminal.sendline("print('got', call(1, stop, (41,)) + 1)")
        assert answer_prompts(terminal, 1) == {1: 41}
        terminal.expect("got 42")
        terminal.sendline("exit()")
