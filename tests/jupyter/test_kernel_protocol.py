"""jupyter_kernel_test's suite, on each kernelspec."""

import queue

import jupyter_kernel_test
import pytest

pytestmark = pytest.mark.xdist_group("kernelspecs")


@pytest.fixture(scope="module", autouse=True)
def in_a_project(kernelspecs, project):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(project)
        # The suite allows a tenth of a second between messages, which a busy machine may not keep.
        patch.setattr(jupyter_kernel_test, "ensure_sync", patient)
        yield


def patient(get):
    return lambda timeout: get(timeout=30)


class Suite:
    """Tests for which a kernel gives no sample are left out, since CI allows no skip."""

    def __init_subclass__(cls):
        needs = {
            "test_pager": "code_page_something",
            "test_display_data": "code_display_data",
            "test_history": "code_history_pattern",
            "test_inspect": "code_inspect_sample",
            "test_clear_output": "code_clear_output",
            "test_execute_result": "code_execute_result",
            "test_execute_stdout": "code_hello_world",
            "test_execute_stderr": "code_stderr",
        }
        for test in (test for test, sample in needs.items() if not getattr(cls, sample)):
            setattr(cls, test, None)

    def flush_channels(self):
        """Up to the end of a request of our own, and not for a fixed time."""
        msg_id = self.kc.kernel_info()
        for channel, last in ((self.kc.shell_channel, "status"), (self.kc.iopub_channel, "idle")):
            while True:
                try:
                    message = channel.get_msg(timeout=30)
                except queue.Empty:
                    pytest.fail("the kernel does not answer")
                jupyter_kernel_test.validate_message(message)
                ends = last in message["content"] or last in message["content"].values()
                if ends and message["parent_header"].get("msg_id") == msg_id:
                    break


class TestPython(Suite, jupyter_kernel_test.KernelTests):
    kernel_name, language_name, file_extension = "kpool-python", "python", ".py"
    code_hello_world = "print('hello, world')"
    code_stderr = "import sys; print('oops', file=sys.stderr)"
    completion_samples = ({"text": "zi", "matches": {"zip"}},)
    complete_code_samples = ("1", "print('hello')")
    incomplete_code_samples = ("print('''hello", "def f(x):\n  x*2")
    invalid_code_samples = ("import = 7q",)
    code_page_something = "zip?"
    code_generate_error = "raise ValueError"
    code_execute_result = ({"code": "1+2+3", "result": "6"}, {"code": "[1]*2", "result": "[1, 1]"})
    code_display_data = (
        {"code": "display({'text/html': '<b>x</b>'}, raw=True)", "mime": "text/html"},
    )
    code_history_pattern = "1?2*"
    # IPython numbers a range of the present session 0, which the suite refuses in any kernel.
    supported_history_operations = ("tail", "search")
    code_inspect_sample = "zip"
    code_clear_output = "from IPython.display import clear_output; clear_output()"


class TestDeno(Suite, jupyter_kernel_test.KernelTests):
    kernel_name, language_name, file_extension = "kpool-deno", "typescript", ".ts"
    code_hello_world = "console.log('hello, world')"
    code_stderr = "console.error('oops')"
    completion_samples = ({"text": "Deno.readTextFileS", "matches": {"readTextFileSync"}},)
    complete_code_samples = ("1 + 1",)
    code_inspect_sample = "Math.max"
    code_generate_error = "throw new Error('no')"
    code_execute_result = ({"code": "1+2+3", "result": "6"},)
    code_display_data = (
        {"code": "await Deno.jupyter.display(Deno.jupyter.html`<b>x</b>`)", "mime": "text/html"},
    )


class TestBash(Suite, jupyter_kernel_test.KernelTests):
    kernel_name, language_name, file_extension = "kpool-bash", "bash", ".sh"
    code_hello_world = "echo 'hello, world'"
    code_stderr = "echo oops >&2"
    completion_samples = ({"text": "echo $BASH_VERSIO", "matches": {"BASH_VERSION"}},)
    complete_code_samples = ("echo 1",)
    incomplete_code_samples = ("if true; then",)
    invalid_code_samples = ("fi",)
    code_generate_error = "false"
    code_inspect_sample = "cd"


class TestSql(Suite, jupyter_kernel_test.KernelTests):
    kernel_name, language_name, file_extension = "kpool-sql", "sql", ".sql"
    completion_samples = ({"text": "SELECT levensh", "matches": {"levenshtein"}},)
    complete_code_samples = ("SELECT 1",)
    incomplete_code_samples = ("SELECT 'a",)
    invalid_code_samples = ("SELEKT 1 1",)
    code_generate_error = "SELECT * FROM nowhere"
    code_execute_result = ({"code": "SELECT 6", "mime": "text/html"},)
    code_inspect_sample = "SELECT levenshtein"
