; Runs Python from inside a launch: signal handlers, and whatever hears a kernel's reports.
;
; An exception cannot pass through machine code. It goes into the dict `raised`, under the address of
; the launch's argument block, and the launch's status then tells every thread to stop.

@main_thread = global ULONG 0  ; set by interrupts.py
@next_check = internal global i64 0  ; in nanoseconds; only the main thread uses it
@raised = external global i8

declare ULONG @PyThread_get_thread_ident()
declare i32 @PyGILState_Ensure()
declare void @PyGILState_Release(i32)
declare i32 @PyErr_CheckSignals()
declare void @PyErr_Fetch(ptr, ptr, ptr)
declare void @PyErr_NormalizeException(ptr, ptr, ptr)
declare i32 @PyException_SetTraceback(ptr, ptr)
declare ptr @PyObject_CallFunction(ptr, ptr, ...)
declare ptr @PyLong_FromVoidPtr(ptr)
declare i32 @PyDict_SetItem(ptr, ptr, ptr)
declare void @Py_DecRef(ptr)

; Taking the GIL can mean a wait for another thread, so the clock keeps it rare.
define void @kernelpy_poll(ptr %arguments, ptr %status.at) ATTRIBUTES {
entry:
  %now.at = alloca i64
  %thread = call ULONG @PyThread_get_thread_ident()
  %main = load ULONG, ptr @main_thread
  %is_main = icmp eq ULONG %thread, %main
  br i1 %is_main, label %time, label %done

time:
  READ_CLOCK
  %next = load i64, ptr @next_check
  %is_due = icmp sge i64 %now, %next
  br i1 %is_due, label %check, label %done

check:
  %later = add i64 %now, INTERVAL
  store i64 %later, ptr @next_check
  %gil = call i32 @PyGILState_Ensure()
  %outcome = call i32 @PyErr_CheckSignals()
  %has_raised = icmp ne i32 %outcome, 0
  call void @release(i32 %gil, i1 %has_raised, ptr %arguments, ptr %status.at)
  br label %done

done:
  ret void
}

@report_format = private constant [4 x i8] c"KiK\00"

; Calls `listener(arguments, site, words)`. A callback of ctypes would swallow a KeyboardInterrupt.
define void @kernelpy_report(ptr %listener, ptr %arguments, ptr %status.at, i32 %site, ptr %words) {
entry:
  %status = load atomic i32, ptr %status.at monotonic, align 4
  %raised = and i32 %status, RAISED
  %is_over = icmp ne i32 %raised, 0
  br i1 %is_over, label %done, label %call

call:
  %gil = call i32 @PyGILState_Ensure()
  %result = call ptr (ptr, ptr, ...) @PyObject_CallFunction(
    ptr %listener, ptr @report_format, ptr %arguments, i32 %site, ptr %words)
  call void @Py_DecRef(ptr %result)
  %has_raised = icmp eq ptr %result, null
  call void @release(i32 %gil, i1 %has_raised, ptr %arguments, ptr %status.at)
  br label %done

done:
  ret void
}

; Releases the GIL, after moving any exception out of the thread.
define internal void @release(i32 %gil, i1 %has_raised, ptr %arguments, ptr %status.at) noinline {
entry:
  %type.at = alloca ptr
  %error.at = alloca ptr
  %traceback.at = alloca ptr
  br i1 %has_raised, label %fetch, label %done

fetch:
  call void @PyErr_Fetch(ptr %type.at, ptr %error.at, ptr %traceback.at)
  call void @PyErr_NormalizeException(ptr %type.at, ptr %error.at, ptr %traceback.at)
  %type = load ptr, ptr %type.at
  %error = load ptr, ptr %error.at
  %traceback = load ptr, ptr %traceback.at
  %has_traceback = icmp ne ptr %traceback, null
  br i1 %has_traceback, label %attach, label %keep

attach:
  call i32 @PyException_SetTraceback(ptr %error, ptr %traceback)
  br label %keep

keep:
  %key = call ptr @PyLong_FromVoidPtr(ptr %arguments)
  call i32 @PyDict_SetItem(ptr @raised, ptr %key, ptr %error)
  call void @Py_DecRef(ptr %key)
  call void @Py_DecRef(ptr %type)
  call void @Py_DecRef(ptr %error)
  call void @Py_DecRef(ptr %traceback)
  atomicrmw or ptr %status.at, i32 RAISED monotonic
  br label %done

done:
  call void @PyGILState_Release(i32 %gil)
  ret void
}
