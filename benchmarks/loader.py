"""The image loader against MXNet's and DALI's, and against ten times the records.

    python benchmarks/loader.py

Each contender that is installed runs in a process of its own, on the same cores and the same file
of 500 x 375 JPEGs. They take turns, so a change in the machine's load hits all. A turn is two
epochs, and only the second is timed: the first uses up whatever the contender made while it waited.
MXNet makes 17 batches ahead, whatever its `prefetch_buffer`, and those would count as free.

Needs Linux, and scikit-learn for its two photographs unless --photos names a folder of others.
"""

import argparse
import importlib.util
import multiprocessing
import os
import random
import statistics
import tempfile
import time
from pathlib import Path

import loader_contenders
from loader_contenders import BATCH_SIZE

PACKAGES = {
    "modtrain": "modtrain",
    "mxnet": "mxnet",
    "dali": "nvidia.dali",
    "image_iter": "nvidia.dali",
}
WIDTH, HEIGHT, QUALITY = 500, 375, 90
DISTINCT_IMAGES = 256


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--records", type=int, default=2048, help="in the smaller file")
    parser.add_argument("--photos", type=Path, help="a folder of JPEGs to cut the images from")
    parser.add_argument("--only", choices=["speed", "scaling"])
    arguments = parser.parse_args()

    images = make_images(arguments.photos)
    kilobytes = statistics.mean(map(len, images)) / 1000
    print(f"{WIDTH} x {HEIGHT} JPEGs of {kilobytes:.0f} kB, {arguments.threads} threads\n")
    with tempfile.TemporaryDirectory() as folder:
        files = write_records(Path(folder, "small"), images, arguments.records)
        if arguments.only != "scaling":
            compare_speed(files, arguments)
        if arguments.only != "speed":
            larger = write_records(Path(folder, "large"), images, 10 * arguments.records)
            compare_sizes({arguments.records: files, 10 * arguments.records: larger}, arguments)


def compare_speed(files, arguments):
    names = [name for name, package in PACKAGES.items() if is_installed(package)]
    workers = {name: Worker(name, files, arguments.threads) for name in names}
    batches = arguments.records // BATCH_SIZE
    # The first epoch is shown apart: it pays for opening the file, and in modtrain for decoding
    # each image whole, to find damage.
    first_epochs = {name: worker.measure(0, batches) for name, worker in workers.items()}
    rounds = {name: [] for name in names}
    for number in range(arguments.rounds):
        first = number % len(names)
        for name in names[first:] + names[:first]:
            rounds[name].append(workers[name].measure(batches, batches))

    images = batches * BATCH_SIZE
    print(
        "| loader | images/s, median (range) | CPU ms per image | modtrain is faster by "
        "| images/s in the first epoch |"
    )
    print("| --- | --- | --- | --- | --- |")
    for name, results in rounds.items():
        rates = [images / result["seconds"] for result in results]
        cpu = statistics.median(1000 * result["cpu"] / images for result in results)
        pairs = zip(results, rounds["modtrain"], strict=True)
        ratios = [theirs["seconds"] / ours["seconds"] for theirs, ours in pairs]
        factor = "" if name == "modtrain" else spread(ratios, ".2f")
        first_rate = images / first_epochs[name]["seconds"]
        print(f"| {name} | {spread(rates, ',.0f')} | {cpu:.2f} | {factor} | {first_rate:,.0f} |")
        workers[name].close()
    print()


def compare_sizes(files_by_count, arguments):
    print("| records | opening and first epoch, s | CPU s | peak memory, MB |")
    print("| --- | --- | --- | --- |")
    for count, files in files_by_count.items():
        worker = Worker("modtrain", files, arguments.threads)
        result = worker.measure(0, count // BATCH_SIZE)
        worker.close()
        print(f"| {count:,} | {result['seconds']:.2f} | {result['cpu']:.2f} | {result['MB']:.0f} |")


class Worker:
    """A contender in its own process. It opens its file in its first measurement."""

    def __init__(self, name, files, threads):
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(
            target=serve, args=(theirs, name, files, threads), daemon=True
        )
        self._process.start()
        theirs.close()
        self._pipe.recv()  # Its imports should not run while another is timed.

    def measure(self, untimed, timed):
        self._pipe.send((untimed, timed))
        return self._pipe.recv()

    def close(self):
        self._pipe.send(None)
        self._process.join()


def serve(pipe, name, files, threads):
    # Imports are no part of opening a file.
    importlib.import_module("cv2")
    if name == "mxnet":
        importlib.import_module("modtrain._optional").import_mxnet()
    else:
        importlib.import_module(PACKAGES[name])
    pipe.send("ready")
    read = None
    for untimed, timed in iter(pipe.recv, None):
        if untimed:
            read(untimed)
        started, cpu_started = time.perf_counter(), time.process_time()
        read = read or getattr(loader_contenders, name)(*files, threads)
        read(timed)
        seconds, cpu = time.perf_counter() - started, time.process_time() - cpu_started
        wait_until_idle()
        pipe.send({"seconds": seconds, "cpu": cpu, "MB": peak_megabytes()})


def wait_until_idle():
    """Let this process finish working ahead, so that it takes nothing from the next in turn."""
    for _ in range(100):
        before = time.process_time()
        time.sleep(0.1)
        if time.process_time() - before < 0.01:
            return


def peak_megabytes():
    # getrusage would include the parent's peak, from before the exec.
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


def make_images(folder):
    import cv2

    if folder is None:
        package = importlib.util.find_spec("sklearn").submodule_search_locations[0]
        folder = Path(package, "datasets", "images")
    paths = sorted(path for path in folder.iterdir() if path.suffix.lower() in (".jpg", ".jpeg"))
    draws, images = random.Random(0), []
    for number in range(DISTINCT_IMAGES):
        photo = cv2.imread(str(paths[number % len(paths)]))
        scale = min(photo.shape[0] / HEIGHT, photo.shape[1] / WIDTH) * draws.uniform(0.88, 1)
        rows, columns = int(HEIGHT * scale), int(WIDTH * scale)
        top = draws.randint(0, photo.shape[0] - rows)
        left = draws.randint(0, photo.shape[1] - columns)
        window = photo[top : top + rows, left : left + columns]
        image = cv2.resize(window, (WIDTH, HEIGHT), interpolation=cv2.INTER_CUBIC)
        images.append(cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, QUALITY])[1].tobytes())
    return images


def write_records(stem, images, count):
    from modtrain import recordio

    rec, idx = f"{stem}.rec", f"{stem}.idx"
    with recordio.MXIndexedRecordIO(idx, rec, "w") as writer:
        for key in range(count):
            header = recordio.IRHeader(0, key % 1000, key, 0)
            writer.write_idx(key, recordio.pack(header, images[key % len(images)]))
    os.sync()  # Or the disk would be written during the measurements.
    return rec, idx


def is_installed(package):
    try:
        return importlib.util.find_spec(package) is not None
    except ModuleNotFoundError:
        return False


def spread(values, form):
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


if __name__ == "__main__":
    main()
