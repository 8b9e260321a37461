"""Every cap on what the other side can make us hold or wait for, each with its reason."""

DEFAULT_PORT = 24816
DEFAULT_ENDPOINT_PORT = 24815

# Frames
CHUNK_BYTES = 256 * 1024  # array bytes per frame: enough to fill a fast link, little enough to stay in cache
MAX_PAYLOAD = 1024 * 1024  # any frame; a call that joins 50,000 arrays fits
WINDOW_BYTES = 8 * 1024 * 1024  # sent but unacknowledged, and so kept for replay: a gigabit for 60 ms
ACK_EVERY_BYTES = WINDOW_BYTES // 8  # keeps the window open with few extra frames
READ_AHEAD_BYTES = 64 * 1024 * 1024  # of uploads, held for a worker that is computing: a batch of 100 images
INLINE_BYTES = 4096  # a smaller array travels inside its message

# What one lease holds
MAX_HANDLES = 4_000_000  # live arrays; about 1 GB of bookkeeping at worst
MAX_TEMPLATES = 4096  # distinct call signatures at a time; the borrower reuses the oldest slot
MAX_TEMPLATE_BYTES = 256 * 1024  # one signature, encoded
MAX_RESULTS = 65_536  # arrays that one call returns
MAX_NESTING = 8  # depth of tuples and lists in an argument
MAX_DIMENSIONS = 64  # NumPy's and PyTorch's own limit; CuPy's is 32
MAX_HOST_VALUES = 65_536  # in a CPU tensor that is an argument, such as a packed sequence's batch sizes
MAX_UNREPORTED_FAILURES = 256  # one for each of the borrower's threads
MAX_NOTICES = 1000  # lines about the link that a lender can make a program print

# CUDA kernels
MAX_KERNEL_BYTES = 240 * 1024  # one source with its names and options, so that it fits in a template
MAX_KERNELS = 4096  # in one lease: sources, and the argument types that each is compiled for. None is ever unloaded
MAX_KERNEL_ARGUMENT_BYTES = 4096  # a struct passed by value; what CUDA allows for all arguments on every GPU
MAX_COMPILER_LOG = 16 * 1024  # characters

# What one worker takes of its machine
WORKER_HOST_BYTES = 2**30  # main memory beside its share's: the interpreter, the libraries, small temporaries
CONTEXT_BYTES = 512 * 2**20  # charged for a GPU context where the driver does not say what it takes
MAX_WORKER_THREADS = 4096  # several pools of one for each core
MAX_WORKER_DESCRIPTORS = 4096  # CUDA takes dozens for each GPU
MAX_SCRATCH_BYTES = 2 * 2**30  # one pairing's compiled kernels; the driver's own cache stops at 1 GB
MAX_SCRATCH_FILES = 50_000

# The upload cache
DEFAULT_CACHE_BYTES = 64 * 2**30  # for each borrower, unless the owner sets another size: a few of the largest models
CACHED_FROM_BYTES = 64 * 1024  # a smaller array crosses the link in less than the round trip that would ask for it
MAX_CACHED = 32_768  # arrays for each borrower; their hints fit in one frame
CACHED_DAYS = 30  # since an array was last used
DISK_RESERVE_BYTES = 5 * 2**30  # it stops growing when less than this is free

# Language models
MAX_MODEL_PARTS = 64  # files of one model
MAX_CONTEXT = 2**21  # tokens
MAX_SLOTS = 16  # requests that one loaded model answers at once
MAX_STREAMS = 32  # requests under way in one lease; each takes a thread of the server's
MAX_REQUEST_BYTES = 32 * 2**20  # one request, with its images. A lease holds twice that in all
MAX_ANSWER_BYTES = 128 * 2**20  # an answer that is not streamed, such as 2,000 embeddings, or one event of a stream
STREAM_WINDOW_BYTES = 256 * 1024  # of an answer, sent and not yet passed on: a thousand tokens
MAX_SERVER_MODELS = 64  # of the owner's own server, on one share
IDLE_MODEL_S = 600.0  # without a request, a model is unloaded

# What one node holds
DEFAULT_LEASES = 4  # on one share at a time, unless its owner sets another number
MAX_LEASES = 64  # on all shares; each costs a process, and a CUDA context on a GPU
MAX_ENDED_LEASES = 1024  # remembered so that a borrower who comes back learns why its lease ended
MAX_MESSAGE = 64 * 1024  # a probe or pairing message
MAX_ARRIVALS = 256  # connections that have not yet said what they are for. One more displaces the oldest
MAX_PROBES = 512  # open probe and pairing connections to a lender
MAX_PER_ADDRESS = 64  # of each of those two kinds, so that one machine cannot take them all
MAX_ANNOUNCEMENTS = 256  # services heard over mDNS
MAX_ADDRESSES = 8  # tried for one peer
MAX_DEVICES = 64  # listed by one peer; eight GPUs of seven MIG instances fit
MAX_INVITATIONS = 256  # open or used, until they expire
MAX_LOG_BYTES = 2 * 2**20  # of the node's log, and of each half of the record of loans: about 5,000 leases

# Taking turns
MAX_WAITING = 512  # places in one lender's queue; each is a connection
MAX_WAITING_EACH = 64  # of one borrower's
MAX_LISTED = 96  # programs that one offer names, running or waiting, so that it fits in a message
DEFAULT_AWAY_S = 900  # a closed lid on the way to a meeting
DEFAULT_IDLE_S = 900  # a pause for thought in a notebook
IDLE_NOTICE_S = 60.0  # for an idle program to save, or to get back to work
HOURS_NOTICE_S = 300.0  # before lending hours end
QUEUE_POLL_S = 2.0  # for which a lender holds a question about a place, unless there is news

# Groups
MAX_GROUPS = 8  # of one machine, with those that it has left
MAX_MEMBERS = 128  # their list fits in a message
GROUP_INVITATION_MINUTES = 24 * 60

# Pairing
PAIRING_ATTEMPTS = 10  # failures per period. Each gives an impostor a chance of one in a million.
PAIRING_PERIOD_S = 60.0
PAIRING_STEP_S = 10.0  # for a step that only machines take part in
PAIRING_PEOPLE_S = 180.0  # for two people to pass on the code
INVITATION_MINUTES = 60
MAX_INVITATION_MINUTES = 7 * 24 * 60
MAX_UNTOLD = 32  # lenders that have yet to hear that this machine has unpaired

# Patience
CONNECT_S = 3.0
ARRIVAL_S = 10.0  # for a new connection to finish TLS and send its request
WORKER_START_S = 120.0  # a cold CUDA start on a slow disk
WAKE_S = 45.0  # for a sleeping machine to wake and join its network
HEARTBEAT_S = 1.0
SILENCE_S = 5.0  # without an answer to heartbeats, the connection is taken for dead and the lease is resumed
DEFAULT_GRACE_S = 30.0  # how long a lease waits for its connection to come back
MAX_GRACE_S = 3600.0  # also how long a lease waits for a program that is frozen, as in a debugger
HANG_UP_S = 1.5  # the grace left after the borrower's system closed the connection: its program has probably died
