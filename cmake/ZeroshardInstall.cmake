include(CMakePackageConfigHelpers)

set(package_folder "${CMAKE_INSTALL_LIBDIR}/cmake/zeroshard")
install(TARGETS zeroshard zeroshard_models zeroshard_cli EXPORT zeroshard)
install(DIRECTORY include/zeroshard TYPE INCLUDE)
install(PROGRAMS tools/tokens.py TYPE BIN RENAME zeroshard-tokens)
install(EXPORT zeroshard NAMESPACE zeroshard:: FILE zeroshardTargets.cmake DESTINATION "${package_folder}")
configure_file(cmake/zeroshardConfig.cmake.in zeroshardConfig.cmake @ONLY)
write_basic_package_version_file(zeroshardConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES "${PROJECT_BINARY_DIR}/zeroshardConfig.cmake" "${PROJECT_BINARY_DIR}/zeroshardConfigVersion.cmake"
        DESTINATION "${package_folder}")
