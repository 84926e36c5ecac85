/* Runs AMX machine code on a CPU without AMX. Each instruction raises SIGILL, and the handler
 * decodes it, does what Intel's manual says, and steps over it. `.ci/amx` preloads this library.
 *
 * It aborts where the hardware or Linux would fault, and on whatever lowgemm is not meant to emit.
 * AMX_FAULT makes a bad machine: "refuse" denies the permission, and "miscount" spoils one sum.
 */
#define _GNU_SOURCE
#include <asm/prctl.h>
#include <dlfcn.h>
#include <errno.h>
#include <float.h>
#include <signal.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <ucontext.h>

enum { TILES = 8, ROWS = 16, ROW_BYTES = 64, COLUMNS = ROW_BYTES / 4, TILE_DATA_FEATURE = 18 };
enum Prefix { NO_PREFIX, PREFIX_66, PREFIX_F3, PREFIX_F2 };
enum Opcode { CONTROL = 0x49, MOVE = 0x4B, MULTIPLY_FLOATS = 0x5C, MULTIPLY = 0x5E };

typedef uint8_t Tile[ROWS][ROW_BYTES];

typedef struct {
  int length, opcode;
  enum Prefix prefix;
  int reg, rm, vvvv; /* the three fields that can name a tile */
  bool in_memory;
  uint8_t *base;  /* with the displacement */
  int64_t stride; /* the scaled index */
} Instruction;

/* Initial-exec storage needs no allocation, so a signal handler may touch it. */
static __thread struct {
  bool configured;
  Tile tiles[TILES];
} thread __attribute__((tls_model("initial-exec")));

static bool permitted, refuses, miscounts;

/* For tests to read. */
_Atomic long amx_multiplies, amx_configured_threads, amx_threads_seen;

static void require(bool condition, const char *fault) {
  if (!condition) {
    fprintf(stderr, "AMX fault: %s\n", fault);
    abort();
  }
}

/* A three-byte VEX prefix, the opcode, ModRM, and perhaps SIB and a displacement. */
static Instruction decode(const greg_t *registers) {
  static const int by_number[] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP,
                                  REG_RSI, REG_RDI, REG_R8,  REG_R9,  REG_R10, REG_R11,
                                  REG_R12, REG_R13, REG_R14, REG_R15};
  const uint8_t *code = (const uint8_t *)registers[REG_RIP];
  require(code[0] == 0xC4 && (code[1] & 0x1F) == 2 && !(code[2] & 0x84), "not an AMX instruction");
  int high_index = code[1] & 0x40 ? 0 : 8, high_base = code[1] & 0x20 ? 0 : 8, mod = code[4] >> 6;
  Instruction in = {.length = 5, .opcode = code[3], .prefix = code[2] & 3, .in_memory = mod != 3,
                    .reg = code[4] >> 3 & 7, .rm = code[4] & 7, .vvvv = ~code[2] >> 3 & 15};
  if (!in.in_memory) return in;

  int base = in.rm;
  if (base == 4) { /* a SIB byte follows */
    int sib = code[in.length++], index = (sib >> 3 & 7) + high_index;
    base = sib & 7;
    in.stride = index == 4 ? 0 : registers[by_number[index]] * (1 << (sib >> 6));
  }
  require(mod != 0 || base != 5, "an address without a base register is not emulated");
  int32_t displacement = 0;
  if (mod == 1) displacement = (int8_t)code[in.length++];
  if (mod == 2) memcpy(&displacement, code + in.length, 4), in.length += 4;
  in.base = (uint8_t *)registers[by_number[base + high_base]] + displacement;
  return in;
}

static void set_configured(bool configured) {
  static __thread bool seen __attribute__((tls_model("initial-exec")));
  amx_threads_seen += !seen;
  seen = true;
  amx_configured_threads += configured - thread.configured;
  thread.configured = configured;
  memset(thread.tiles, 0, sizeof thread.tiles);
}

static void configure(const uint8_t *given) {
  struct {
    uint8_t palette, start_row, reserved[14];
    uint16_t row_bytes[16];
    uint8_t rows[16];
  } full = {.palette = 1};
  for (int i = 0; i < TILES; i++) full.row_bytes[i] = ROW_BYTES, full.rows[i] = ROWS;
  require(!memcmp(given, &full, sizeof full), "the configuration is not eight full tiles");
  set_configured(true);
}

/* tdpb[su][su]d. A row of B holds four consecutive values of K for each column. */
static void multiply(Instruction in) {
  require(in.vvvv < TILES && in.reg != in.rm && in.reg != in.vvvv && in.rm != in.vvvv,
          "a multiply needs three different tiles");
  bool a_signed = in.prefix == PREFIX_F2 || in.prefix == PREFIX_F3;
  bool b_signed = in.prefix == PREFIX_F2 || in.prefix == PREFIX_66;
  int32_t b[ROW_BYTES][COLUMNS];
  uint32_t sums[ROWS][COLUMNS];
  for (int k = 0; k < ROW_BYTES; k++)
    for (int n = 0; n < COLUMNS; n++) {
      uint8_t byte = thread.tiles[in.vvvv][k / 4][4 * n + k % 4];
      b[k][n] = b_signed ? (int8_t)byte : byte;
    }
  memcpy(sums, thread.tiles[in.reg], sizeof sums);
  for (int m = 0; m < ROWS; m++)
    for (int k = 0; k < ROW_BYTES; k++) {
      uint8_t byte = thread.tiles[in.rm][m][k];
      int32_t a = a_signed ? (int8_t)byte : byte;
      for (int n = 0; n < COLUMNS; n++) sums[m][n] += a * b[k][n];
    }
  sums[3][5] += miscounts;
  memcpy(thread.tiles[in.reg], sums, sizeof sums);
  amx_multiplies++;
}

static float flushed(float x) { return x > -FLT_MIN && x < FLT_MIN ? 0 : x; }

static float bfloat16(const uint8_t *row, int index) {
  uint32_t bits = (uint32_t)row[2 * index + 1] << 24 | row[2 * index] << 16;
  float x;
  memcpy(&x, &bits, sizeof x);
  return flushed(x);
}

/* tdpbf16ps. A row of B holds two consecutive values of K for each column. */
static void multiply_floats(Instruction in) {
  float b[ROW_BYTES / 2][COLUMNS], sums[ROWS][COLUMNS];
  for (int k = 0; k < ROW_BYTES / 2; k++)
    for (int n = 0; n < COLUMNS; n++) b[k][n] = bfloat16(thread.tiles[in.vvvv][k / 2], 2 * n + k % 2);
  memcpy(sums, thread.tiles[in.reg], sizeof sums);
  for (int m = 0; m < ROWS; m++)
    for (int k = 0; k < ROW_BYTES / 2; k++) {
      float a = bfloat16(thread.tiles[in.rm][m], k);
      for (int n = 0; n < COLUMNS; n++) sums[m][n] = flushed(sums[m][n] + a * b[k][n]);
    }
  memcpy(thread.tiles[in.reg], sums, sizeof sums);
  amx_multiplies++;
}

static void use_tiles(Instruction in) {
  require(permitted, "the process has no permission");
  require(thread.configured, "the tiles are not configured");
  uint8_t(*rows)[ROW_BYTES] = thread.tiles[in.reg];
  if (in.opcode == CONTROL && in.prefix == PREFIX_F2) /* tilezero */
    memset(rows, 0, sizeof(Tile));
  else if (in.opcode == MOVE && in.in_memory && in.prefix == PREFIX_F2) /* tileloadd */
    for (int i = 0; i < ROWS; i++) memcpy(rows[i], in.base + i * in.stride, ROW_BYTES);
  else if (in.opcode == MOVE && in.in_memory && in.prefix == PREFIX_F3) /* tilestored */
    for (int i = 0; i < ROWS; i++) memcpy(in.base + i * in.stride, rows[i], ROW_BYTES);
  else if (in.opcode == MULTIPLY && !in.in_memory)
    multiply(in);
  else if (in.opcode == MULTIPLY_FLOATS && !in.in_memory && in.prefix == PREFIX_F3)
    multiply_floats(in);
  else
    require(false, "an unknown instruction");
}

static void on_illegal_instruction(int signal, siginfo_t *info, void *context) {
  greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
  Instruction in = decode(registers);
  if (in.opcode != CONTROL || in.prefix != NO_PREFIX)
    use_tiles(in);
  else if (in.in_memory) /* ldtilecfg */
    configure(in.base + in.stride);
  else /* tilerelease */
    set_configured(false);
  registers[REG_RIP] += in.length;
}

/* In the place of libc's, to answer the request for AMX as Linux would. */
long syscall(long number, ...) {
  long args[6];
  va_list list;
  va_start(list, number);
  for (int i = 0; i < 6; i++) args[i] = va_arg(list, long);
  va_end(list);
  if (number == SYS_arch_prctl && args[0] == ARCH_REQ_XCOMP_PERM && args[1] == TILE_DATA_FEATURE) {
    permitted = !refuses;
    if (refuses) errno = ENOSPC;
    return -refuses;
  }
  static long (*real)(long, ...);
  if (!real) real = dlsym(RTLD_NEXT, "syscall");
  return real(number, args[0], args[1], args[2], args[3], args[4], args[5]);
}

__attribute__((constructor)) static void install(void) {
  const char *fault = getenv("AMX_FAULT") ?: "";
  refuses = !strcmp(fault, "refuse"), miscounts = !strcmp(fault, "miscount");
  /* Other signals wait, as they would for one instruction. */
  struct sigaction action = {.sa_sigaction = on_illegal_instruction, .sa_flags = SA_SIGINFO};
  sigfillset(&action.sa_mask);
  sigaction(SIGILL, &action, NULL);
}
