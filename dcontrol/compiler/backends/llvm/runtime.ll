; The one handler that XLA calls for every kernel. It finds the kernel by its key, or has it loaded.
; It shares the chunks of the batch with XLA's threads, and waits only for those that one has begun.

; The structures of xla/ffi/api/c_api.h, as far as they are used.
%Extension = type { i64, i32, ptr, ptr }
%Metadata = type { i64, { i64, ptr, i32, i32 } }
%List = type { i64, ptr, i64, ptr, ptr }
%Attributes = type { i64, ptr, i64, ptr, ptr, ptr }
%Frame = type { i64, ptr, ptr, ptr, i32, %List, %List, %Attributes }
%Array = type { i32, i64, ptr }
%Api = type { i64, ptr, { i64, ptr, i32, i32 }, ptr, [13 x ptr] }
%ErrorArguments = type { i64, ptr, ptr, i32 }
%ScheduleArguments = type { i64, ptr, ptr, ptr, ptr }

; key, chunk, finish, running calls: `_Slot` in runtime.py.
%Slot = type { i64, ptr, ptr, i64 }
; key, episodes, episodes in a chunk, helper threads, bytes of scratch, bytes of a chunk's sums.
%Request = type { i64, i64, i64, i64, i64, i64 }
; next chunk, finished chunks, threads that hold the job, chunks, function, arguments, results,
; partial sums, request. It is on the heap, as a helper may start very late.
%Job = type { i64, i64, i64, i64, ptr, ptr, ptr, ptr, %Request }

@slots = global [SLOTS x %Slot] zeroinitializer
@loader = global ptr null ; Python's (key, code, bytes) -> whether it has loaded that module.
@gone = private constant [32 x i8] c"The kernel could not be loaded.\00"
@full = private constant [43 x i8] c"There is not enough memory for the kernel.\00"

declare ptr @malloc(i64)
declare void @free(ptr)
declare i32 @YIELD()

define internal ptr @room(i64 %bytes) {
  %padded = add i64 %bytes, 64
  %block = call ptr @malloc(i64 %padded)
  ret ptr %block
}

define internal ptr @aligned(ptr %block) {
  %past = getelementptr i8, ptr %block, i64 63
  %start = call ptr @llvm.ptrmask(ptr %past, i64 -64)
  ret ptr %start
}

define internal void @release(ptr %job) {
  %holders = getelementptr %Job, ptr %job, i64 0, i32 2
  %before = atomicrmw sub ptr %holders, i64 1 seq_cst
  %is_last = icmp eq i64 %before, 1
  br i1 %is_last, label %drop, label %done
drop:
  call void @free(ptr %job)
  br label %done
done:
  ret void
}

; Runs chunks until none is left.
define internal void @work(ptr %job, ptr %block) {
entry:
  %scratch = call ptr @aligned(ptr %block)
  %given = load %Job, ptr %job
  %chunks = extractvalue %Job %given, 3
  %chunk = extractvalue %Job %given, 4
  %args = extractvalue %Job %given, 5
  %results = extractvalue %Job %given, 6
  %sums = extractvalue %Job %given, 7
  %request = extractvalue %Job %given, 8
  %episodes = extractvalue %Request %request, 1
  %each = extractvalue %Request %request, 2
  %bytes = extractvalue %Request %request, 5
  %finished = getelementptr %Job, ptr %job, i64 0, i32 1
  br label %claim
claim:
  %k = atomicrmw add ptr %job, i64 1 seq_cst
  %is_left = icmp slt i64 %k, %chunks
  br i1 %is_left, label %run, label %done
run:
  %first = mul i64 %k, %each
  %past = add i64 %first, %each
  %end = call i64 @llvm.smin(i64 %past, i64 %episodes)
  %offset = mul i64 %k, %bytes
  %partial = getelementptr i8, ptr %sums, i64 %offset
  call void %chunk(ptr %args, ptr %results, ptr %scratch, ptr %partial, i64 %first, i64 %end)
  atomicrmw add ptr %finished, i64 1 seq_cst
  br label %claim
done:
  ret void
}

; A helper that cannot have its scratch space leaves the work to the others.
define internal void @help(ptr %job) {
entry:
  %size = getelementptr %Job, ptr %job, i64 0, i32 8, i32 4
  %bytes = load i64, ptr %size
  %block = call ptr @room(i64 %bytes)
  %failed = icmp eq ptr %block, null
  br i1 %failed, label %done, label %run
run:
  call void @work(ptr %job, ptr %block)
  call void @free(ptr %block)
  br label %done
done:
  call void @release(ptr %job)
  ret void
}

define internal ptr @error(ptr %api, ptr %message, i32 %code) {
  %arguments = alloca %ErrorArguments
  %a = insertvalue %ErrorArguments { i64 32, ptr null, ptr null, i32 0 }, ptr %message, 2
  %b = insertvalue %ErrorArguments %a, i32 %code, 3
  store %ErrorArguments %b, ptr %arguments
  %entry = getelementptr %Api, ptr %api, i64 0, i32 4, i64 0
  %create = load ptr, ptr %entry
  %error = call ptr %create(ptr %arguments)
  ret ptr %error
}

; Offers the job to one of XLA's threads, if it has a pool.
define internal void @offer(ptr %api, ptr %context, ptr %job) {
entry:
  %arguments = alloca %ScheduleArguments
  %holders = getelementptr %Job, ptr %job, i64 0, i32 2
  atomicrmw add ptr %holders, i64 1 seq_cst
  %a = insertvalue %ScheduleArguments { i64 40, ptr null, ptr null, ptr @help, ptr null }, ptr %context, 2
  %b = insertvalue %ScheduleArguments %a, ptr %job, 4
  store %ScheduleArguments %b, ptr %arguments
  %schedule.at = getelementptr %Api, ptr %api, i64 0, i32 4, i64 11
  %schedule = load ptr, ptr %schedule.at
  %error = call ptr %schedule(ptr %arguments)
  %is_fine = icmp eq ptr %error, null
  br i1 %is_fine, label %done, label %refused
refused:
  call void @release(ptr %job)
  %c = insertvalue { i64, ptr, ptr } { i64 24, ptr null, ptr null }, ptr %error, 2
  store { i64, ptr, ptr } %c, ptr %arguments
  %destroy.at = getelementptr %Api, ptr %api, i64 0, i32 4, i64 2
  %destroy = load ptr, ptr %destroy.at
  call void %destroy(ptr %arguments)
  br label %done
done:
  ret void
}

define internal ptr @run(ptr %frame, ptr %api, %Request %request, ptr %chunk, ptr %finish) {
entry:
  %episodes = extractvalue %Request %request, 1
  %each = extractvalue %Request %request, 2
  %helpers = extractvalue %Request %request, 3
  %scratch.bytes = extractvalue %Request %request, 4
  %partial.bytes = extractvalue %Request %request, 5
  %last = sub i64 %episodes, 1
  %whole = udiv i64 %last, %each
  %chunks = add i64 %whole, 1
  %sums.bytes = mul i64 %chunks, %partial.bytes
  %bytes = add i64 %scratch.bytes, %sums.bytes
  %block = call ptr @room(i64 %bytes)
  %job = call ptr @room(i64 ptrtoint (ptr getelementptr (%Job, ptr null, i64 1) to i64))
  %no.block = icmp eq ptr %block, null
  %no.job = icmp eq ptr %job, null
  %failed = or i1 %no.block, %no.job
  br i1 %failed, label %fail, label %begin
fail:
  call void @free(ptr %block)
  call void @free(ptr %job)
  %error = call ptr @error(ptr %api, ptr @full, i32 8)
  ret ptr %error
begin:
  %scratch = call ptr @aligned(ptr %block)
  %sums = getelementptr i8, ptr %scratch, i64 %scratch.bytes
  %context.at = getelementptr %Frame, ptr %frame, i64 0, i32 3
  %args.at = getelementptr %Frame, ptr %frame, i64 0, i32 5, i32 4
  %results.at = getelementptr %Frame, ptr %frame, i64 0, i32 6, i32 4
  %context = load ptr, ptr %context.at
  %args = load ptr, ptr %args.at
  %results = load ptr, ptr %results.at
  %j0 = insertvalue %Job zeroinitializer, i64 1, 2
  %j1 = insertvalue %Job %j0, i64 %chunks, 3
  %j2 = insertvalue %Job %j1, ptr %chunk, 4
  %j3 = insertvalue %Job %j2, ptr %args, 5
  %j4 = insertvalue %Job %j3, ptr %results, 6
  %j5 = insertvalue %Job %j4, ptr %sums, 7
  %j6 = insertvalue %Job %j5, %Request %request, 8
  store %Job %j6, ptr %job
  br label %invite
invite:
  %invited = phi i64 [0, %begin], [%more, %another]
  %wants = icmp slt i64 %invited, %helpers
  br i1 %wants, label %another, label %share
another:
  call void @offer(ptr %api, ptr %context, ptr %job)
  %more = add i64 %invited, 1
  br label %invite
share:
  call void @work(ptr %job, ptr %block)
  %finished = getelementptr %Job, ptr %job, i64 0, i32 1
  br label %wait
wait:
  %count = load atomic i64, ptr %finished seq_cst, align 8
  %is_over = icmp eq i64 %count, %chunks
  br i1 %is_over, label %end, label %pause
pause:
  call i32 @YIELD()
  br label %wait
end:
  call void %finish(ptr %args, ptr %results, ptr %scratch, ptr %sums, i64 %chunks)
  call void @free(ptr %block)
  call void @release(ptr %job)
  ret ptr null
}

define ptr @handler(ptr %frame) {
entry:
  %extension.at = getelementptr %Frame, ptr %frame, i64 0, i32 1
  %extension = load ptr, ptr %extension.at
  %is_call = icmp eq ptr %extension, null
  br i1 %is_call, label %call, label %version
version: ; XLA asks once which version of its interface this was written for.
  %metadata.at = getelementptr %Extension, ptr %extension, i64 0, i32 3
  %metadata = load ptr, ptr %metadata.at
  %major = getelementptr %Metadata, ptr %metadata, i64 0, i32 1, i32 2
  store [3 x i32] [i32 0, i32 3, i32 0], ptr %major ; The third is the handler's traits.
  ret ptr null
call:
  %api.at = getelementptr %Frame, ptr %frame, i64 0, i32 2
  %api = load ptr, ptr %api.at
  %attributes.at = getelementptr %Frame, ptr %frame, i64 0, i32 7, i32 5
  %attributes = load ptr, ptr %attributes.at
  %both = load [2 x ptr], ptr %attributes ; In the order of their names: code, request.
  %code.at = extractvalue [2 x ptr] %both, 0
  %array = extractvalue [2 x ptr] %both, 1
  %data.at = getelementptr %Array, ptr %array, i64 0, i32 2
  %data = load ptr, ptr %data.at
  %request = load %Request, ptr %data
  %key = extractvalue %Request %request, 0
  br label %probe
probe:
  %index = phi i64 [0, %call], [%next, %other], [0, %missing], [0, %evicted]
  %slot = getelementptr %Slot, ptr @slots, i64 %index
  %held = load atomic i64, ptr %slot seq_cst, align 8
  %is_ours = icmp eq i64 %held, %key
  br i1 %is_ours, label %found, label %other
other:
  %next = add i64 %index, 1
  %is_end = icmp eq i64 %next, SLOTS
  br i1 %is_end, label %missing, label %probe
missing:
  %code = load { ptr, i64 }, ptr %code.at
  %start = extractvalue { ptr, i64 } %code, 0
  %length = extractvalue { ptr, i64 } %code, 1
  %load = load ptr, ptr @loader
  %answer = call i64 %load(i64 %key, ptr %start, i64 %length)
  %is_loaded = icmp eq i64 %answer, 1
  br i1 %is_loaded, label %probe, label %fail
fail:
  %error = call ptr @error(ptr %api, ptr @gone, i32 13)
  ret ptr %error
found:
  %calls = getelementptr %Slot, ptr %slot, i64 0, i32 3
  atomicrmw add ptr %calls, i64 1 seq_cst
  %still = load atomic i64, ptr %slot seq_cst, align 8
  %is_held = icmp eq i64 %still, %key
  br i1 %is_held, label %go, label %evicted
evicted:
  atomicrmw sub ptr %calls, i64 1 seq_cst
  br label %probe
go:
  %chunk.at = getelementptr %Slot, ptr %slot, i64 0, i32 1
  %finish.at = getelementptr %Slot, ptr %slot, i64 0, i32 2
  %chunk = load ptr, ptr %chunk.at
  %finish = load ptr, ptr %finish.at
  %outcome = call ptr @run(ptr %frame, ptr %api, %Request %request, ptr %chunk, ptr %finish)
  atomicrmw sub ptr %calls, i64 1 seq_cst
  ret ptr %outcome
}

; Sets a slot's key, which 0 clears, and returns how many calls are running in it.
define i64 @publish(ptr %slot, i64 %key) {
  store atomic i64 %key, ptr %slot seq_cst, align 8
  %calls.at = getelementptr %Slot, ptr %slot, i64 0, i32 3
  %calls = load atomic i64, ptr %calls.at seq_cst, align 8
  ret i64 %calls
}
