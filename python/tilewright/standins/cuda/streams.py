"""Contexts, streams, events and captured graphs. Work runs at once, in the order of the calls."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from tilewright.sim import synchronize
from tilewright.standins.cuda.errors import Code, Failure, invalid
from tilewright.standins.cuda.session import Int, Session, answers, api, has_no_effect

CONTEXT = 0x100
"""The only one, which is current in every thread."""
_LEGACY_STREAMS, _PER_THREAD_STREAM = (0, 1), 2

Work = Callable[[], None]


@dataclass(eq=False)
class Graph:
    """The order of capture is one in which every dependency holds."""

    work: list[Work] = field(default_factory=list)
    is_capturing: bool = False


@dataclass(eq=False)
class Stream:
    flags: int = 0
    priority: int = 0
    graph: Graph | None = None

    @property
    def capture(self) -> Graph | None:
        return self.graph if self.graph and self.graph.is_capturing else None


@dataclass(eq=False)
class Event:
    graph: Graph | None = None


has_no_effect("""
    cuInit cuCtxSetCurrent cuCtxPushCurrent cuCtxDestroy cuDevicePrimaryCtxRelease
    cuDevicePrimaryCtxSetFlags cudaStreamSetAttribute cuStreamSetAttribute cudaGraphUpload
    cuGraphUpload cudaThreadExchangeStreamCaptureMode cuThreadExchangeStreamCaptureMode
""")
answers("cuCtxCreate cuDevicePrimaryCtxRetain cuCtxGetCurrent", "P", CONTEXT)
answers("cuStreamGetCtx", "P", CONTEXT, position=1)
answers("cuCtxGetDevice cuCtxGetFlags", "i", 0)
answers("cudaStreamGetDevice cuStreamGetDevice", "i", 0, position=1)
answers("cuCtxGetId", "Q", 1, position=1)
answers("cuCtxGetApiVersion", "i", 3020, position=1)
# Nothing is timed.
answers("cudaEventElapsedTime cuEventElapsedTime", "f", math.nan)


def stream_of(session: Session, handle: int) -> Stream:
    if handle in _LEGACY_STREAMS:
        handle = 0
    elif handle == _PER_THREAD_STREAM:
        handle = -session.thread
    if handle <= 0:
        session.objects.setdefault(handle, Stream())
    return session.the(Stream, handle)


def enqueue(session: Session, handle: int, work: Work, *, is_launch: bool = False) -> None:
    """A dependent launch overlaps only the launch just before it, in the same stream."""
    stream = stream_of(session, handle)

    def run() -> None:
        if not is_launch or session.last_stream is not stream:
            synchronize()
        session.last_stream = stream
        work()

    if stream.capture:
        stream.capture.work.append(run)
    else:
        run()


@api("cuCtxPopCurrent")
def _pop_context(session: Session, out: int) -> None:
    session.process.put_optional(out, "P", CONTEXT)


@api("cuDevicePrimaryCtxGetState")
def _context_state(session: Session, device: Int, flags: int, is_active: int) -> None:
    session.process.put(flags, "i", 0)
    session.process.put(is_active, "i", 1)


@api("cudaDeviceGetStreamPriorityRange", "cuCtxGetStreamPriorityRange")
def _priorities(session: Session, least: int, greatest: int) -> None:
    session.process.put_optional(least, "i", 0)
    session.process.put_optional(greatest, "i", -5)


@api("cudaStreamCreateWithPriority", "cuStreamCreateWithPriority")
def _create_stream(session: Session, out: int, flags: Int, priority: Int) -> None:
    session.process.put(out, "P", session.new_handle(Stream(flags, priority)))


@api("cudaStreamCreateWithFlags", "cuStreamCreate")
def _create_with_flags(session: Session, out: int, flags: Int) -> None:
    _create_stream(session, out, flags, 0)


@api("cudaStreamCreate")
def _create_plain(session: Session, out: int) -> None:
    _create_stream(session, out, 0, 0)


@api("cudaStreamGetFlags", "cuStreamGetFlags")
def _flags(session: Session, stream: int, out: int) -> None:
    session.process.put(out, "i", stream_of(session, stream).flags)


@api("cudaStreamGetPriority", "cuStreamGetPriority")
def _priority(session: Session, stream: int, out: int) -> None:
    session.process.put(out, "i", stream_of(session, stream).priority)


@api("cudaStreamGetId", "cuStreamGetId")
def _identity(session: Session, stream: int, out: int) -> None:
    session.process.put(out, "Q", id(stream_of(session, stream)))


@api("cudaDeviceSynchronize", "cudaThreadSynchronize", "cuCtxSynchronize")
def _await_all(session: Session) -> None:
    synchronize()
    if session.has_failed_launch:
        session.has_failed_launch = False
        raise Failure(Code.LAUNCH_FAILED)


@api("cudaStreamSynchronize", "cudaStreamQuery", "cuStreamSynchronize", "cuStreamQuery")
def _await_stream(session: Session, stream: int) -> None:
    if stream_of(session, stream).capture:
        raise invalid("the stream is being captured", Code.STREAM_CAPTURE_UNSUPPORTED)
    _await_all(session)


@api("cudaEventCreate", "cudaEventCreateWithFlags", "cuEventCreate")
def _create_event(session: Session, out: int) -> None:
    session.process.put(out, "P", session.new_handle(Event()))


@api("cudaEventRecord", "cudaEventRecordWithFlags", "cuEventRecord", "cuEventRecordWithFlags")
def _record(session: Session, event: int, stream: int) -> None:
    session.the(Event, event).graph = stream_of(session, stream).capture


@api("cudaEventSynchronize", "cudaEventQuery", "cuEventSynchronize", "cuEventQuery")
def _await_event(session: Session, event: int) -> None:
    session.the(Event, event)
    _await_all(session)


@api("cudaStreamWaitEvent", "cuStreamWaitEvent")
def _wait(session: Session, stream: int, event: int) -> None:
    waiter = stream_of(session, stream)
    waiter.graph = waiter.capture or session.the(Event, event).graph
    enqueue(session, stream, lambda: None)


def _destroyer(kind: type, *names: str) -> None:
    @api(*names)
    def destroy(session: Session, handle: int) -> None:
        session.the(kind, handle)
        del session.objects[handle]


_destroyer(Stream, "cudaStreamDestroy", "cuStreamDestroy")
_destroyer(Event, "cudaEventDestroy", "cuEventDestroy")
_destroyer(
    Graph, "cudaGraphDestroy", "cudaGraphExecDestroy", "cuGraphDestroy", "cuGraphExecDestroy"
)


@api("cudaLaunchHostFunc", "cuLaunchHostFunc")
def _host_function(session: Session, stream: int, function: int, data: int) -> None:
    enqueue(session, stream, lambda: session.process.invoke(function, data, 0, 0))


@api("cudaStreamAddCallback", "cuStreamAddCallback")
def _callback(session: Session, stream: int, function: int, data: int) -> None:
    enqueue(session, stream, lambda: session.process.invoke(function, stream, 0, data))


@api("cudaStreamBeginCapture", "cuStreamBeginCapture")
def _begin_capture(session: Session, handle: int) -> None:
    stream = stream_of(session, handle)
    if stream.capture:
        raise invalid("the stream is being captured already", Code.ILLEGAL_STATE)
    stream.graph = Graph(is_capturing=True)


@api("cudaStreamEndCapture", "cuStreamEndCapture")
def _end_capture(session: Session, stream: int, out: int) -> None:
    if (graph := stream_of(session, stream).capture) is None:
        raise Failure(Code.ILLEGAL_STATE)
    graph.is_capturing = False
    session.process.put(out, "P", session.new_handle(graph))


@api("cudaStreamIsCapturing", "cuStreamIsCapturing")
def _is_capturing(session: Session, stream: int, out: int) -> None:
    session.process.put(out, "i", stream_of(session, stream).capture is not None)


@api("cudaStreamGetCaptureInfo", "cuStreamGetCaptureInfo")
def _capture_info(session: Session, stream: int, status: int, identity: int) -> None:
    _is_capturing(session, stream, status)
    session.process.put_optional(identity, "Q", id(stream_of(session, stream).capture))


@api("cudaGraphInstantiate", "cudaGraphInstantiateWithFlags")
@api("cuGraphInstantiate", "cuGraphInstantiateWithFlags")
def _instantiate(session: Session, out: int, graph: int) -> None:
    session.process.put(out, "P", session.new_handle(session.the(Graph, graph)))


@api("cudaGraphLaunch", "cuGraphLaunch")
def _launch_graph(session: Session, graph: int, stream: int) -> None:
    works = session.the(Graph, graph).work

    def run() -> None:
        for work in works:
            work()
        synchronize()

    enqueue(session, stream, run)
