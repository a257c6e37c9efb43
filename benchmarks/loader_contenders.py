"""The loaders that `loader.py` compares, each set to give the same kind of batch.

That is shuffled float32 images of 224 x 224, from a random resized crop and a random mirror,
normalised by channel. All resize bilinearly, and decode with the exact DCT and smooth colour.
MXNet alone stores channels first, having no other layout. Each function returns one that reads a
given number of batches.
"""

import itertools

BATCH_SIZE, SIDE = 64, 224
AREAS, ASPECTS = (0.08, 1.0), (3 / 4, 4 / 3)
MEAN, STD = (123.68, 116.78, 103.94), (58.39, 57.12, 57.38)


def modtrain(rec, idx, threads):
    import modtrain

    batches = _endless(_record_iter(modtrain.io.ImageRecordIter, rec, idx, threads))
    return lambda count: all(itertools.islice(batches, count))


def image_iter(rec, idx, threads):
    import modtrain

    batches = _endless(_record_iter(modtrain.dali.ImageIter, rec, idx, threads))
    return lambda count: all(itertools.islice(batches, count))


def mxnet(rec, idx, threads):
    from modtrain._optional import import_mxnet

    batches = _endless(_record_iter(import_mxnet().io.ImageRecordIter, rec, idx, threads))

    def read(count):
        for batch in itertools.islice(batches, count):
            batch.data[0].wait_to_read()

    return read


def dali(rec, idx, threads):
    from nvidia.dali import fn, pipeline_def

    # DALI at its fastest: it decodes the window alone, and like the others does not antialias.
    # It is spared the change to channels-first, and the copy out of its buffers.
    @pipeline_def(batch_size=BATCH_SIZE, num_threads=threads, device_id=None)
    def images():
        encoded, label = fn.readers.mxnet(path=rec, index_path=idx, random_shuffle=True)
        image = fn.decoders.image_random_crop(
            encoded, random_area=AREAS, random_aspect_ratio=ASPECTS
        )
        image = fn.resize(image, size=(SIDE, SIDE), antialias=False)
        mirror = fn.random.coin_flip()
        image = fn.crop_mirror_normalize(
            image, mean=MEAN, std=STD, mirror=mirror, output_layout="HWC"
        )
        return image, label

    pipeline = images()
    pipeline.build()

    def read(count):
        for _ in range(count):
            pipeline.run()

    return read


def _record_iter(kind, rec, idx, threads):
    return kind(
        path_imgrec=rec,
        path_imgidx=idx,
        data_shape=(3, SIDE, SIDE),
        batch_size=BATCH_SIZE,
        shuffle=True,
        random_resized_crop=True,
        min_random_area=AREAS[0],
        max_random_area=AREAS[1],
        min_aspect_ratio=ASPECTS[0],
        max_aspect_ratio=ASPECTS[1],
        rand_mirror=True,
        preprocess_threads=threads,
        verbose=False,
        **{f"mean_{channel}": value for channel, value in zip("rgb", MEAN, strict=True)},
        **{f"std_{channel}": value for channel, value in zip("rgb", STD, strict=True)},
    )


def _endless(iterator):
    while True:
        yield from iterator
        iterator.reset()
