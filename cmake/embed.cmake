# Writes the files of SOURCES, a list joined by "|", into OUTPUT as the table fw_embedded.
# Kernels include each other by file name alone, so no two may share one.
string(REPLACE "|" ";" sources "${SOURCES}")
set(arrays "")
set(rows "")
set(count 0)
foreach(path IN LISTS sources)
  get_filename_component(name "${path}" NAME)
  file(READ "${path}" digits HEX)
  string(REGEX REPLACE "(..)" "0x\\1," bytes "${digits}")
  string(APPEND arrays "static const unsigned char file${count}[] = {${bytes}0};\n")
  string(APPEND rows "    {\"${name}\", (const char *)file${count}},\n")
  math(EXPR count "${count} + 1")
endforeach()
string(SHA256 digest "${arrays}${rows}")
file(WRITE "${OUTPUT}" "#include \"jit/embedded.h\"\n${arrays}"
     "const fw_embedded_file fw_embedded[] = {\n${rows}};\n"
     "const int fw_embedded_count = ${count};\n"
     "const char fw_embedded_digest[] = \"${digest}\";\n")
