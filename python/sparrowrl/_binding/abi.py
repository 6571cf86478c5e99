"""include/sparrow.h in ctypes, under the header's own names. A test compares the two."""

from ctypes import (
    CFUNCTYPE,
    POINTER,
    Structure,
    c_char,
    c_char_p,
    c_double,
    c_int,
    c_int64,
    c_size_t,
    c_uint8,
    c_uint32,
    c_uint64,
    c_void_p,
)
from typing import Any

NO_VERSION = -1
CURVES = {"reward": 0, "evaluation": 1}
ENCODINGS = {"adaptive": 0, "varint": 1, "dense": 2}

log_fn = CFUNCTYPE(None, c_void_p, c_char_p)
progress_fn = CFUNCTYPE(c_int, c_void_p, c_uint64, c_uint64)


class spw_error(Structure):
    _fields_ = (("status", c_int), ("message", c_char * 508))


class spw_digest(Structure):
    _fields_ = (("bytes", c_uint8 * 16),)


class spw_file_options(Structure):
    _fields_ = (
        ("size", c_size_t),
        ("threads", c_uint32),
        ("encoding", c_int),
        ("log", log_fn),
        ("progress", progress_fn),
        ("user", c_void_p),
    )


class spw_delta_stats(Structure):
    _fields_ = (
        ("size", c_size_t),
        ("digest", spw_digest),
        ("elements", c_uint64),
        ("changed", c_uint64),
        ("dense_bytes", c_uint64),
        ("delta_bytes", c_uint64),
    )


class spw_client_options(Structure):
    _fields_ = (
        ("size", c_size_t),
        ("hub", c_char_p),
        ("name", c_char_p),
        ("seed", c_char_p),
        ("scratch", c_char_p),
        ("log", log_fn),
        ("user", c_void_p),
        ("threads", c_uint32),
        ("streams", c_uint32),
        ("timeout_ms", c_uint32),
        ("encoding", c_int),
        ("part", c_uint32),
        ("parts", c_uint32),
        ("session", c_uint64),
        ("max_attempts", c_uint32),
        ("lease_ms", c_uint32),
        ("job_deadline_ms", c_uint32),
        ("in_flight", c_uint32),
        ("region", c_char_p),
        ("relay", c_char_p),
        ("advertise", c_char_p),
        ("whole_tensors", c_uint32),
        ("capacity", c_uint32),
        ("shared_weights", c_uint32),
        ("task", c_char_p),
        ("base_repository", c_char_p),
        ("base_revision", c_char_p),
        ("keep", c_char_p),
        ("fetches_base", c_uint32),
    )


class spw_version(Structure):
    _fields_ = (
        ("size", c_size_t),
        ("number", c_int64),
        ("step", c_uint64),
        ("digest", spw_digest),
        ("parent", spw_digest),
        ("elements", c_uint64),
        ("changed", c_uint64),
        ("dense_bytes", c_uint64),
        ("delta_bytes", c_uint64),
    )


class spw_tensor(Structure):
    _fields_ = (
        ("name", c_char_p),
        ("dtype", c_char_p),
        ("shape", POINTER(c_uint64)),
        ("rank", c_size_t),
    )


class spw_file(Structure):
    _fields_ = (("name", c_char_p), ("data", c_void_p), ("size", c_size_t))


class spw_publish_options(Structure):
    _fields_ = (
        ("size", c_size_t),
        ("step", c_uint64),
        ("allow_removal", c_uint32),
        ("files", POINTER(spw_file)),
        ("file_count", c_size_t),
        ("progress", progress_fn),
        ("user", c_void_p),
    )


class spw_tensor_update(Structure):
    _fields_ = (
        ("tensor", spw_tensor),
        ("whole", c_void_p),
        ("bytes", c_size_t),
        ("count", c_size_t),
        ("indices", c_void_p),
        ("values", c_void_p),
        ("contents", c_void_p),
    )


class spw_place(Structure):
    _fields_ = (("fd", c_int), ("offset", c_uint64))


class spw_update(Structure):
    _fields_ = (
        ("version", POINTER(spw_version)),
        ("tensors", POINTER(spw_tensor_update)),
        ("tensor_count", c_size_t),
        ("files", POINTER(spw_file)),
        ("file_count", c_size_t),
        ("places", POINTER(spw_place)),
    )


class spw_follower_state(Structure):
    _fields_ = (
        ("size", c_size_t),
        ("connected", c_uint32),
        ("staged", c_int64),
        ("active", c_int64),
        ("received_bytes", c_uint64),
    )


class spw_base(Structure):
    _fields_ = (
        ("size", c_size_t),
        ("repository", c_char * 200),
        ("revision", c_char * 48),
        ("dense_bytes", c_uint64),
    )


class spw_bytes(Structure):
    _fields_ = (("data", c_void_p), ("size", c_size_t))


class spw_version_id(Structure):
    _fields_ = (("number", c_int64), ("digest", spw_digest))


class spw_result(Structure):
    _fields_ = (
        ("dropped", c_char_p),
        ("actor", c_char_p),
        ("payload", spw_bytes),
        ("versions", POINTER(spw_version_id)),
        ("version_count", c_size_t),
    )


class spw_arrival(Structure):
    _fields_ = (("batch", c_uint64), ("index", c_uint64), ("result", spw_result))


class spw_job_state(Structure):
    _fields_ = (
        ("size", c_size_t),
        ("ready_actors", c_uint64),
        ("max_attempts", c_uint32),
        ("job_deadline_ms", c_uint32),
    )


class spw_job(Structure):
    _fields_ = (("batch", c_uint64), ("index", c_uint64), ("payload", spw_bytes))


_handle = c_void_p
_file_options = POINTER(spw_file_options)
_publish_options = POINTER(spw_publish_options)
_job = POINTER(spw_job)

# These return a status, and take an spw_error after the arguments listed.
FALLIBLE: dict[str, tuple[Any, ...]] = {
    "spw_digest_checkpoint": (c_char_p, _file_options, POINTER(spw_digest)),
    "spw_diff": (c_char_p, c_char_p, c_char_p, _file_options, POINTER(spw_delta_stats)),
    "spw_apply": (
        c_char_p,
        POINTER(c_char_p),
        c_size_t,
        c_char_p,
        _file_options,
        POINTER(spw_digest),
    ),
    "spw_publisher_open": (POINTER(spw_client_options), POINTER(_handle)),
    "spw_publisher_wait": (_handle, c_uint32, POINTER(spw_version)),
    "spw_publisher_checkpoint": (_handle, c_char_p, _publish_options),
    "spw_publisher_begin": (_handle, POINTER(spw_tensor), c_size_t, _publish_options),
    "spw_publisher_put": (_handle, c_char_p, c_uint64, c_void_p, c_size_t),
    "spw_publisher_end": (_handle,),
    "spw_publisher_submit": (_handle, c_uint64, c_int64, POINTER(spw_bytes), c_size_t),
    "spw_publisher_collect": (
        _handle,
        c_uint64,
        c_uint32,
        POINTER(POINTER(spw_result)),
        POINTER(c_size_t),
    ),
    "spw_publisher_peek": (_handle, c_uint64, POINTER(spw_result), c_size_t),
    "spw_publisher_submit_singly": (
        _handle,
        c_uint64,
        c_int64,
        POINTER(spw_bytes),
        POINTER(c_uint64),
        c_size_t,
    ),
    "spw_publisher_take_arrivals": (
        _handle,
        c_uint32,
        POINTER(spw_arrival),
        c_size_t,
        POINTER(c_size_t),
    ),
    "spw_publisher_release_job": (_handle, c_uint64, c_uint64),
    "spw_publisher_plot": (_handle, c_int, c_int64, c_double),
    "spw_check_trainer_url": (c_char_p, c_uint32),
    "spw_publisher_refuse": (_handle, c_uint64, c_uint64, c_char_p),
    "spw_follower_open": (POINTER(spw_client_options), POINTER(_handle)),
    "spw_follower_get_state": (_handle, POINTER(spw_follower_state)),
    "spw_follower_begin_update": (_handle, c_uint32, POINTER(POINTER(spw_update))),
    "spw_follower_view_weights": (_handle, POINTER(POINTER(spw_update))),
    "spw_follower_preview_update": (_handle, c_uint32, POINTER(POINTER(spw_update))),
    "spw_follower_reset_engine": (_handle, c_uint32, c_int),
    "spw_follower_await_base": (_handle, c_uint32, POINTER(spw_base)),
    "spw_follower_base_progress": (_handle, c_uint64, c_uint64),
    "spw_follower_take_job": (_handle, c_uint32, POINTER(_job)),
    "spw_follower_progress": (_handle, _job, c_uint64),
    "spw_follower_finish_job": (_handle, _job, spw_bytes, c_uint64),
    "spw_follower_leave": (_handle, c_uint32),
}

# These return nothing.
INFALLIBLE: dict[str, tuple[Any, ...]] = {
    "spw_publisher_close": (_handle,),
    "spw_publisher_cancel": (_handle,),
    "spw_publisher_get_job_state": (_handle, POINTER(spw_job_state)),
    "spw_publisher_release": (_handle, c_uint64),
    "spw_publisher_set_scoring": (_handle, c_int),
    "spw_follower_close": (_handle,),
    "spw_follower_end_update": (_handle, c_int),
    "spw_follower_require_contents": (_handle,),
    "spw_follower_end_base": (_handle, c_char_p, c_char_p),
    "spw_follower_fail_job": (_handle, _job, c_char_p),
}
