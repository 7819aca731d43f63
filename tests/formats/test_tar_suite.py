from format_suite import FormatSuite
from helpers import write_tar


class TestSuite(FormatSuite):
    suffix = ".tar"

    def write(self, path, count, size=8):
        samples = [{"__key__": f"k{n}", "txt": b"%d" % n * (size // 4)} for n in range(count)]
        write_tar(path, samples)
        return samples
